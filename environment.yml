# From the repository's root: conda env create -f environment.yml
name: bankml
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - pip
  - ipywidgets>=8
  - jupyterlab>=4
  - matplotlib-base>=3.8
  - numba>=0.68,<0.69
  - numpy>=2.1
  - pandas>=2.2
  - scipy>=1.15
  - tokenizers>=0.21,<1
  - pytest
  - nbval
  # pip adds the rest. It builds llama.cpp with the system's C++ compiler: conda-forge's build of it
  # leaves out AVX2, and would be a flattering baseline.
  - pip:
      - --editable .[all]
