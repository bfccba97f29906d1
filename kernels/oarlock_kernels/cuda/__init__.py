"""The GPU back end: Triton kernels, cuBLAS for large products, and CUDA graphs."""

from oarlock_kernels.cuda.backend import TritonKernels

__all__ = ["TritonKernels"]
