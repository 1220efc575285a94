# One image for Dataflow's workers and for the Flex Template's launcher. docs/dataflow.md has the
# steps. Build it from the repository's root:
#
#   docker build -f docker/Dockerfile --build-arg PYTHON_VERSION=3.11 .

# Both must be those of the machine that launches the job.
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.78.0
ARG BEAM_IMAGE=apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION}
# Any Debian-like image with that Python will do, such as python:3.11-slim.
ARG BASE_IMAGE=${BEAM_IMAGE}
ARG LAUNCHER_IMAGE=gcr.io/dataflow-templates-base/python311-template-launcher-base:latest

FROM ${BEAM_IMAGE} AS beam
FROM ${LAUNCHER_IMAGE} AS launcher


FROM ${BASE_IMAGE} AS build
ARG PYTHON_VERSION
ARG BEAM_VERSION
# Paths in the build context, or for the package anything that pip can install.
ARG USER_REQUIREMENTS=""
ARG USER_PACKAGE=""
ARG SYSTEM_PACKAGES=""

RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc g++ git libc6-dev ${SYSTEM_PACKAGES}
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# TensorFlow would double the image. A builder that needs it names it in USER_REQUIREMENTS.
COPY requirements.txt /source/
RUN grep -vE '^(tensorflow|keras|libclang)==' /source/requirements.txt > /tmp/worker.txt \
 && pip install --no-deps -r /tmp/worker.txt

COPY . /source
WORKDIR /source
RUN pip install --no-deps . \
 && if [ -n "${USER_REQUIREMENTS}" ]; then pip install -c requirements.txt -r "${USER_REQUIREMENTS}"; fi \
 && if [ -n "${USER_PACKAGE}" ]; then pip install -c requirements.txt "${USER_PACKAGE}"; fi \
 && python -I docker/check_versions.py "${PYTHON_VERSION}" "${BEAM_VERSION}"


FROM ${BASE_IMAGE}
ARG SYSTEM_PACKAGES=""
RUN if [ -n "${SYSTEM_PACKAGES}" ]; then \
      apt-get update \
      && apt-get install -y --no-install-recommends ${SYSTEM_PACKAGES} \
      && rm -rf /var/lib/apt/lists/*; \
    fi

COPY --from=build /opt/venv /opt/venv
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher
COPY docker/flex_launcher.py /template/flex_launcher.py

# `boot` would otherwise make an environment of its own, which lacks what /opt/venv holds.
# Nothing is installed at start-up, so the workers need no internet.
ENV PATH=/opt/venv/bin:$PATH \
    RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1 \
    FLEX_TEMPLATE_PYTHON_PY_FILE=/template/flex_launcher.py

# The Flex Template service runs its own launcher in place of this.
ENTRYPOINT ["/opt/apache/beam/boot"]
