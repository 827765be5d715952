name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    # The lab cluster needs Debian's Slurm, and makes network namespaces and mounts.
    container:
      image: python:3.11-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade tests run the first release
      - run: git config --global --add safe.directory "$PWD"
      - name: Lint and test
        if: github.event_name == 'push' || github.event_name == 'pull_request'
        run: .ci/run
      - name: The thorough tests, on the newest torch and Lightning
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: .ci/run test-all
        env:
          TORCH: torch
