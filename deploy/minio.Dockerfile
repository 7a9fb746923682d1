# MinIO's makers no longer publish images, so this installs conda-forge's build, which the tests run too.
FROM mambaorg/micromamba:2

RUN micromamba install --yes --name base --channel conda-forge minio-server curl && micromamba clean --all --yes

USER root
RUN install --directory --owner "$MAMBA_USER" /data
USER $MAMBA_USER
ENV PATH=/opt/conda/bin:$PATH
