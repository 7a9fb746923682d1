# Save as .github/workflows/engines.yml. The runner must be able to reach your gateway.
name: Engines

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: self-hosted
    env:
      ENGINESMITH_SERVER: ${{ vars.ENGINESMITH_SERVER }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Enginesmith from your copy of its repository
        env:
          ENGINESMITH_GIT_URL: ${{ vars.ENGINESMITH_GIT_URL }}
        run: pip install "enginesmith[torch] @ git+$ENGINESMITH_GIT_URL"
      - name: Prepare, compile and verify
        env:
          ENGINESMITH_TOKEN: ${{ secrets.ENGINESMITH_TOKEN }}
        run: enginesmith build --junit build/junit.xml --markdown build/summary.md
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('build/summary.md') != '' }}
        run: cat build/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: engines
          path: |
            build/*/*.tgz
            build/*/*.html
            build/junit.xml
