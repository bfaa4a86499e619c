name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
    inputs:
      newest_trl:
        description: Test against TRL's newest release, as the weekly run does
        type: boolean

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      UV_TORCH_BACKEND: cpu  # three CUDA builds of PyTorch would fill the disk
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.15
            3.14
      - name: Let bubblewrap make user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Admit the newest TRL
        if: github.event_name == 'schedule' || inputs.newest_trl
        run: |
          .ci/admit-newest-trl
          echo "PYTEST_ADDOPTS=--exhaustive --deselect tests/trainer/test_bad_input.py::test_an_unsupported_trl_version" >> "$GITHUB_ENV"
      - run: .ci/run
