"""What hpcjobs assumes about other libraries: their versions, their private names, and the patches that it makes."""
