name: test

on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - {python: "3.11", torch: "torch==2.14.1 torchvision==0.29.1"}
          - {python: "3.12", torch: "torch==2.11.0 torchvision==0.26.0"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make .venv/bin/pip && .venv/bin/pip install ${{ matrix.torch }}
      # The third-party corpus is not in this repository, so the tests run as a user's do: on recordings of Caffe.
      - run: env -u CI make test
      - run: make lint
