"""Operations on each element. One definition holds the meaning, the GPU code and the function."""
