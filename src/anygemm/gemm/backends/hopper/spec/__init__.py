"""What is fixed when a kernel is compiled. `kernel.KernelSpec` joins the records of the other modules."""
