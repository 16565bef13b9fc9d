# Never built or run. From the repository's root: docker build -f deploy/Dockerfile -t rayquant .
FROM python:3.14-slim
# Triton compiles its launcher with gcc, and KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY rayquant /src/rayquant
RUN pip install --no-cache-dir "/src[jobs]" && rm -rf /src && useradd --create-home ray
USER ray
WORKDIR /home/ray
# Where this file is missing, Ray asks cloud metadata servers where it runs, even with usage statistics off.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0
