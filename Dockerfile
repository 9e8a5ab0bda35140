FROM python:3.13.7-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY tideturn tideturn
# Numba's cache goes by each source file's exact time, which image layers keep only to the second.
RUN python -m venv /opt/tideturn \
    && /opt/tideturn/bin/pip install --no-cache-dir . \
    && find /opt/tideturn/lib/python3.13/site-packages/tideturn -name '*.py' -exec touch --date=2020-01-01 {} +

FROM python:3.13.7-slim-bookworm
COPY --from=build /opt/tideturn /opt/tideturn
RUN useradd --create-home --uid 10001 tideturn && install --directory --owner=tideturn /home/tideturn/data
ENV PATH=/opt/tideturn/bin:$PATH
USER 10001
WORKDIR /home/tideturn
RUN tideturn compile
CMD ["tideturn", "--help"]
