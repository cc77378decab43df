"""The CUDA and CPU engines, behind one interface."""
