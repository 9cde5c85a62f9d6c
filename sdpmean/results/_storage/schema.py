"""The schema of format 3, which follows from the records' annotations.

docs/file-format.md lists it, and a test compares the two. To rename an attribute, add it to
`_KEY_NAMES`. Any other change to a record needs a new format and a migration.
"""

from dataclasses import fields
from types import NoneType, SimpleNamespace
from typing import Union, get_args, get_origin

from sdpmean._bounds.centrality import CentralityBound
from sdpmean._data.block_means import BlockRule
from sdpmean._data.point_batch import PointSets
from sdpmean._data.sampling import Sampling
from sdpmean._typing import Array, Columns, Matrix
from sdpmean.certificates.centrality import CentralityCertificate
from sdpmean.certificates.columns import ColumnCertificate
from sdpmean.certificates.constraints import ConstraintCertificate
from sdpmean.certificates.filtered import FilteredWeighting
from sdpmean.certificates.median import MedianCertificate, MedianDuals
from sdpmean.certificates.slabs import Level, SlabCertificate
from sdpmean.certificates.spectral import SpectralCertificate, Weighting
from sdpmean.results.diagnostics import Anchoring, Blend, Clipping, Descent, Info, Reweighting
from sdpmean.results.evidence import Evidence
from sdpmean.results.margins import Margins
from sdpmean.results.spread import Spread
from sdpmean.slabs.rule import SlabRule

VERSION = 3

# The class that holds each record in memory. `Estimate` imports this module, so a fit is just its
# attributes.
RECORDS: dict[str, type] = {
    "fit": SimpleNamespace,
    "proof": SpectralCertificate,
    "filter": FilteredWeighting,
    "columns": ColumnCertificate,
    "weighting": Weighting,
    "info": Info,
    "centrality": CentralityCertificate,
    "median": MedianCertificate,
    "median_duals": MedianDuals,
    "points": PointSets,
    "slabs": SlabCertificate,
    "level": Level,
    "evidence": Evidence,
    "constraints": ConstraintCertificate,
    "centrality_bound": CentralityBound,
    "sampling": Sampling,
    "blocking": BlockRule,
    "noise": Spread,
    "margins": Margins,
    "slab_rule": SlabRule,
    "anchoring": Anchoring,
    "descent": Descent,
    "reweighting": Reweighting,
    "blend": Blend,
    "clipping": Clipping,
}
_FIT_TYPES = {
    "method": "text",
    "location": "array",
    "certificate": "centrality or median or slabs or null",
    "duals": "named arrays or median_duals",
    "weights": "array or null",
    "info": "info",
    "columns": "labels or null",
    "diagnostics": "anchoring or blend or descent or reweighting or clipping or null",
    "evidence": "evidence or null",
    "proof": "proof or null",
    "notes": "list of text",
    "dropped": "row labels",
}
_TYPE_NAMES: dict[object, str] = {
    NoneType: "null",
    bool: "flag",
    int: "integer",
    float: "number",
    str: "text",
    Array: "array",
    Matrix: "array or sparse",
    Columns: "labels or null",
    dict[str, str]: "named texts",
    **{holder: record for record, holder in RECORDS.items()},
}
# The attributes whose key has another name, and those whose annotation does not give their type.
_KEY_NAMES = {"n_used": "rows", "spread": "noise", "slabs": "slab_rule"}
_KEY_TYPES = {
    ("proof", "filters"): "list of filter",
    ("filter", "correlation"): "array",
    ("constraints", "matrix"): "sparse",
}


def get_key(attribute: str) -> str:
    """Return the key under which a file holds an attribute."""
    return _KEY_NAMES.get(attribute, attribute)


def list_attribute_types(record: str) -> dict[str, str]:
    """Return the type of each attribute of a record.

    A type is a name from `codec.PLAIN` or a record, several joined by " or ", or "list of" one.
    """
    if record == "fit":
        return _FIT_TYPES
    return {
        field.name: _KEY_TYPES.get((record, field.name)) or _name_type(field.type)
        for field in fields(RECORDS[record])
    }


def _name_type(annotation: object) -> str:
    if get_origin(annotation) is Union:
        return " or ".join(map(_name_type, get_args(annotation)))
    if get_origin(annotation) is tuple:
        return f"list of {_name_type(get_args(annotation)[0])}"
    return _TYPE_NAMES[annotation]
