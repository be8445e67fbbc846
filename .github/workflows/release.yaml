# Publishes a version when its tag, such as v0.1.0, is pushed.
#
# The repository needs the variables REGISTRY (a host), REGISTRY_PATH (under it) and REGISTRY_USER, and the
# secret REGISTRY_TOKEN. The image becomes REGISTRY/REGISTRY_PATH/kube-levee.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}
  REGISTRY_USER: ${{ vars.REGISTRY_USER }}
  IMAGE: ${{ vars.REGISTRY }}/${{ vars.REGISTRY_PATH }}/kube-levee
  CHARTS: oci://${{ vars.REGISTRY }}/${{ vars.REGISTRY_PATH }}/charts

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the image, and take the binary from it
        run: |
          version=${GITHUB_REF_NAME#v}
          docker build --file deploy/Dockerfile --tag "$IMAGE:$version-$ARCH" .
          test "$(docker run --rm "$IMAGE:$version-$ARCH" --version)" = "kube-levee $version"
          docker cp "$(docker create "$IMAGE:$version-$ARCH"):/usr/local/bin/kube-levee" .
          tar --create --gzip --file "kube-levee-$version-linux-$ARCH.tar.gz" kube-levee LICENSE
      - name: Push the image
        env:
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          docker login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
          docker push "$IMAGE:${GITHUB_REF_NAME#v}-$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: kube-levee-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: release
          merge-multiple: true
      - name: Publish one image for both architectures, and a chart that names it
        env:
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          version=${GITHUB_REF_NAME#v}
          docker login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
          docker buildx imagetools create --tag "$IMAGE:$version" "$IMAGE:$version-amd64" "$IMAGE:$version-arm64"
          sed --in-place "s|^  repository: kube-levee$|  repository: $IMAGE|" deploy/helm/kube-levee/values.yaml
          helm package deploy/helm/kube-levee --version "$version" --app-version "$version" --destination release
          helm registry login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
          helm push "release/kube-levee-$version.tgz" "$CHARTS"
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd release && sha256sum kube-levee-* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" release/* --verify-tag --generate-notes
