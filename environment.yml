# conda env create -f environment.yml && conda activate ampcourse && python bootstrap.py start
name: ampcourse
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - pytorch>=2.11
  - numpy>=1.26
  - click>=8.2
  - rich>=13.7
  - tqdm>=4.66
  - pydantic>=2.7
  - ruamel.yaml>=0.18
  - beautifulsoup4>=4.12
  - lazy_loader>=0.4
  - cloudpickle>=3.0
  - filelock>=3.16
  - typing_extensions>=4.10
  # The course
  - torchvision>=0.26
  - jupyterlab>=4.2
  - matplotlib-base>=3.9
  - nbclient>=0.10
  - nbformat>=5.10
  - ipykernel>=6.29
  - jupyter_client>=8.6
  - psutil>=5.9
  # The tests
  - pytest>=8.2
  - pytest-xdist>=3.6
  - pytest-timeout>=2.3
  - nbval>=0.11
  - jupytext>=1.16
  - hypothesis>=6.100
  - ml_dtypes>=0.5
  - tensorboard>=2.16
  - hatchling>=1.27
  - selenium>=4.20
  - transformers>=5.0
  - accelerate>=1.10
  - lightning>=2.5
  # The site
  - myst-nb>=1.3
  - sphinx>=8.1
  - sphinx-book-theme>=1.1
  - sphinx-design>=0.6
  - sphinx-copybutton>=0.5
  - pip:
      - latex2mathml>=3.77
      - torchao>=0.14
      - peft>=0.18
      - timm>=1.0
      - diffusers>=0.35
      - torch-optimi>=0.3
      - bitsandbytes>=0.48
