"""The CPU backend: the solver's and the model's jaxprs, compiled to vector code by LLVM."""
