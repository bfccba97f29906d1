# docker build --target operator -t oarlock-operator .
# docker build --target engine -t oarlock-engine .
# docker build --target engine -t oarlock-engine-cuda --build-arg DEVICE=cuda .

# Any Debian or Ubuntu image with Python 3.11 or later and its venv module, such as one with EFA.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/venv \
    && echo /opt/oarlock >"$(python -c 'import site; print(site.getsitepackages()[0])')/oarlock.pth"

# Only the lists leave this stage, so no other edit of pyproject.toml installs anything again.
FROM base AS requirements
COPY pyproject.toml /
RUN python -c "import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path('/pyproject.toml').read_text())['project']; \
[pathlib.Path(f'/{extra}.txt').write_text('\n'.join(project.get('dependencies', []) + needs)) \
for extra, needs in project['optional-dependencies'].items()]"

FROM base AS torch
# cpu or cuda
ARG DEVICE=cpu
# NCCL loads rdma-core's libraries at run time, and Triton compiles its launchers with gcc.
RUN case $DEVICE in cpu) exit ;; cuda) ;; *) echo "DEVICE is $DEVICE; use cpu or cuda" >&2; exit 1 ;; esac \
    && headers=$(python -c "import sysconfig; print(sysconfig.get_path('include'))") \
    && apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev rdma-core ibverbs-providers librdmacm1 \
       $([ -e "$headers/Python.h" ] || echo python3-dev) \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_VERSION=2.13.0
# Set it to PyTorch's index of CPU wheels: pip's own index may have only the CUDA build, which runs
# on a CPU too but is several GB larger.
ARG TORCH_CPU_INDEX=
RUN if [ "$DEVICE" = cpu ]; then options="--no-deps ${TORCH_CPU_INDEX:+--index-url $TORCH_CPU_INDEX}"; fi \
    && pip install --no-compile $options "torch==$TORCH_VERSION" \
    && cd /opt/venv/lib/python3*/site-packages/torch && rm -rf include test bin/test_* bin/protoc*
# Some device plugins, such as GKE's, mount the GPU driver here.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# A read-only root cannot cache bytecode, so it is compiled here, on every core. As with pip, a
# library's file for another Python version may fail to compile.
FROM torch AS engine-dependencies
COPY --from=requirements /engine.txt /opt/requirements.txt
RUN pip install --no-compile -r /opt/requirements.txt \
    && { python -m compileall -qq -j 0 -x /tests/ /opt/venv || true; }

FROM base AS operator-dependencies
COPY --from=requirements /operator.txt /opt/requirements.txt
RUN pip install --no-compile -r /opt/requirements.txt \
    && { python -m compileall -qq -j 0 -x /tests/ /opt/venv || true; }

FROM base AS package
RUN pip install hatchling
COPY . /source
RUN pip install --no-deps --no-compile --no-build-isolation --target /common /source \
    && mkdir /parts && cd /common && mv oarlock oarlock_kernels oarlock_operator bin /parts

FROM operator-dependencies AS operator
COPY --from=package /common /opt/oarlock
COPY --from=package /parts/bin/oarlock-operator /opt/venv/bin/
COPY --from=package /parts/oarlock_operator /opt/oarlock/oarlock_operator
RUN python -m compileall -q /opt/oarlock
ENV HOME=/tmp USER=oarlock PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["oarlock-operator"]

FROM engine-dependencies AS engine
COPY --from=package /parts/oarlock_kernels /opt/oarlock/oarlock_kernels
RUN python -m oarlock_kernels.precompile
COPY --from=package /common /opt/oarlock
COPY --from=package /parts/bin/oarlock /opt/venv/bin/
COPY --from=package /parts/oarlock /opt/oarlock/oarlock
RUN python -m compileall -q /opt/oarlock
# With USER set, a library that asks for the user's name needs no passwd entry.
ENV HOME=/tmp USER=oarlock PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8000 8001
ENTRYPOINT ["oarlock"]
