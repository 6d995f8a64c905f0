"""`install` and `headwise run`: putting a whole process's attention on the kernels."""
