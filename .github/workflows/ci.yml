name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last becomes `python3`; the first is the oldest that elbowroom supports.
          python-version: |
            3.10
            3.11
      - name: Allow user namespaces, as Debian does
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Run the tests and the linters
        # These runners have only cgroup v2, so the tests that cap memory skip.
        run: sudo env "PATH=$PATH" "TESTS_MAY_SKIP=no cgroup v1 memory controller" .ci/run

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install build
      - run: python scripts/release.py
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
