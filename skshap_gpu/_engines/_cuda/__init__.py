"""The CUDA engine, which compiles the kernels of csrc/cuda for the user's card and runs them.

``_batches`` cuts a call's rows into batches, and ``_transfers`` carries each batch to a GPU and
back. There, ``_resident`` holds the program's arrays, in memory that ``_memory`` keeps between
calls. ``_kernels`` fits each method's kernel to the card, and ``_launch`` compiles and launches it.
``_blocks`` reduces finished values before they leave the GPU.

Every module but ``_kernels`` imports CuPy, so other rooms import them only once a GPU is in use.
"""
