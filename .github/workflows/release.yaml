# A tag such as v1.2.3 builds the packages, the chart and the images, and drafts a release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  tests:
    uses: ./.github/workflows/tests.yaml

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check the tag against pyproject.toml and the changelog
        run: |
          version=${GITHUB_REF_NAME#v}
          grep --fixed-strings --line-regexp "version = \"$version\"" pyproject.toml
          grep --fixed-strings --line-regexp "## $version" CHANGELOG.md
      - run: pipx run build --sdist
      - run: helm package deploy/helm/aviary --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-source
          path: dist/

  wheels:
    needs: source
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # auditwheel refuses a wheel with no kernels, which is what a failed compiler leaves.
      - run: pipx run 'cibuildwheel>=3,<4' --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux_* cp312-manylinux_* cp313-manylinux_*
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: dist/

  images:
    needs: [source, tests]
    strategy:
      matrix:
        target: [cpu, cuda, tpu]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: docker/setup-buildx-action@v3
      # The repository's variables REGISTRY and IMAGE say where images go. GitHub's own takes the job's token.
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ vars.REGISTRY_USER || github.actor }}
          password: ${{ secrets.REGISTRY_PASSWORD || github.token }}
      - uses: docker/build-push-action@v6
        with:
          context: .
          file: docker/Dockerfile
          target: ${{ matrix.target }}
          tags: ${{ vars.REGISTRY }}/${{ vars.IMAGE }}:${{ matrix.target }}-${{ github.ref_name }}
          push: true
          sbom: true
          provenance: mode=max

  draft:
    needs: [images, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
