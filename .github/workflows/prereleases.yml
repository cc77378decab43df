# Meets a change in another library's format or interface before that library's users do.
name: Pre-releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        builds: [pre-releases, nightlies]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: pip install --pre --editable ".[test]"
      - name: Replace the main libraries with their nightly builds
        if: matrix.builds == 'nightlies'
        run: |
          newest="pip install --pre --upgrade --no-deps"
          $newest --index-url https://pypi.anaconda.org/scientific-python-nightly-wheels/simple \
            pandas pyarrow scikit-learn scipy
          $newest --index-url https://pypi.anaconda.org/lightgbm-packages/simple lightgbm
          $newest "xgboost @ git+https://github.com/dmlc/xgboost#subdirectory=python-package"
          $newest "shap @ git+https://github.com/shap/shap"
      - run: pip list
      - run: pytest -q
