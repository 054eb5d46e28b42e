service: "service.dap_service.app:Dap"
name: dap
description: "An image classifier that keeps learning. Set DAP_STACK to an absolute path or an s3:// URL."
# Only code: no stack, no images, no .env.
include:
  - "/dap_serve/**/*.py"
  - "/service/dap_service/**/*.py"
  - "/service/dap_service/page/*"
  - "/LICENSE"
docker:
  python_version: "3.14"
python:
  lock_packages: false
  # The dependencies of pyproject.toml with its cpu and s3 extras, which BentoML does not read beside this file.
  packages:
    - "bentoml>=1.4.40,<1.5"
    - "defusedxml>=0.7.1"
    - "fastapi>=0.171"
    - "filelock>=4.7"
    - "httptools>=0.9"
    - "httpx>=0.29"
    - "imagecodecs>=2027.1.1"
    - "jinja2>=3.1"
    - "joblib>=1.6"
    - "numpy>=2.5"
    - "pillow>=13.1"
    - "pillow-heif>=1.10"
    - "platformdirs>=4.16"
    - "prometheus-client>=0.27"
    - "psutil>=7.2"
    - "pydantic>=2.14"
    - "python-json-logger>=4.2"
    - "python-multipart>=0.0.38"
    - "rich>=15.0"
    - "safetensors>=0.8"
    - "scipy>=1.18"
    - "tenacity>=9.2"
    - "tifffile>=2027.1.6"
    - "threadpoolctl>=3.8"
    - "typer>=0.37"
    - "uvicorn>=0.59"
    - "uvloop>=0.24; sys_platform != 'win32'"
    - "onnxruntime>=1.32"
    - "obstore>=0.12"
