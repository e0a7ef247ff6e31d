# conda env create -f environment.yml && conda activate slowcase && slowcase run
name: slowcase
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.11
  - triton>=3.6
  - cuda-bindings>=12.9
  - cupy>=14
  - cuda-cupti-dev  # the tracer's headers
  - cuda-cudart-dev
  - c-compiler
  - cxx-compiler  # for the native launcher
  - psutil>=5.9
  - libcst>=1.8
  - msgspec>=0.19
  - jupyterlab>=4
  - ipywidgets>=8
  - papermill>=2.7
  - matplotlib>=3.9
  - seaborn>=0.13
  - pandas>=2.2
  - nbconvert>=7.16
  - nvidia-ml-py>=12.535
  - pip
  - pip:
      - --editable .
