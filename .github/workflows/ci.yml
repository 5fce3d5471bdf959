name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: .ci/run

  speed:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Restore earlier timings, for the plot
        uses: actions/cache@v6
        with:
          path: .benchmarks/*-head.json
          key: timings-${{ github.run_id }}
          restore-keys: timings-
      - name: Select the base commit
        id: base
        env:
          EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        # `before` is all zeros on a first push, and is not in the clone after a force push.
        run: |
          for candidate in "$EVENT_BASE" HEAD^; do
            if git cat-file -e "$candidate^{commit}:benchmarks/timing/gate.py" 2> /dev/null; then
              echo "commit=$(git rev-parse "$candidate^{commit}")" >> "$GITHUB_OUTPUT"
              exit 0
            fi
          done
          echo "::notice::No earlier commit has the benchmarks, so the speed comparison is skipped."
      - run: pip install tox
        if: steps.base.outputs.commit
      - run: tox -e bench -- --base "$BASE"
        if: steps.base.outputs.commit
        env:
          BASE: ${{ steps.base.outputs.commit }}
      - uses: actions/upload-artifact@v7
        if: always() && steps.base.outputs.commit
        with:
          name: timings
          include-hidden-files: true
          path: |
            .benchmarks/*.json
            .benchmarks/history.png
