# From the repository's root:  docker build -f deploy/Dockerfile -t kube-levee:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN scripts/build-image-root /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin
USER 65532:65532
EXPOSE 7443 7444
ENTRYPOINT ["kube-levee"]
CMD ["serve"]
