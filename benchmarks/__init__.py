"""Speed and accuracy benchmarks, through the public interface. Run `python -m benchmarks`."""
