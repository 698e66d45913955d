# Gates each pull request against the latest results of main. Copy this file to .github/workflows/, set SUITE, and set
# the repository variable QBENCH_GIT_URL to where qbench is, with a commit: https://example.com/qbench.git@<commit>
name: qbench

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:
  schedule:
    # GitHub drops a cache that goes unused for a week, and main's results are kept in one.
    - cron: "17 4 * * 1,4"

permissions:
  contents: read

# Runs on main take turns, so that an older commit's results never replace a newer one's.
concurrency:
  group: qbench-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  gates:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      SUITE: suites/llm.toml
      HF_HOME: ${{ github.workspace }}/.cache/huggingface
      QBENCH_CACHE: ${{ github.workspace }}/.cache/qbench
      RUN: ${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install qbench
        id: install
        env:
          QBENCH_GIT_URL: ${{ vars.QBENCH_GIT_URL }}
        run: |
          if [ -z "$QBENCH_GIT_URL" ]; then
            echo "::error::Set the repository variable QBENCH_GIT_URL to qbench's git URL."
            exit 1
          fi
          python -m pip install "qbench-harness @ git+$QBENCH_GIT_URL"

      - name: Restore models and data
        id: models
        uses: actions/cache/restore@v4
        with:
          path: ${{ env.HF_HOME }}
          key: qbench-models-${{ hashFiles(env.SUITE) }}
          restore-keys: qbench-models-

      # A cache entry cannot be updated, so each run saves its own and the next restores the newest.
      - name: Restore measurements
        uses: actions/cache/restore@v4
        with:
          path: ${{ env.QBENCH_CACHE }}
          key: qbench-measurements-${{ env.RUN }}
          restore-keys: qbench-measurements-

      - name: Restore main's results
        uses: actions/cache/restore@v4
        with:
          path: main-results
          key: qbench-main-${{ env.RUN }}
          restore-keys: qbench-main-

      - name: Run the suite
        id: suite
        run: |
          options=(--out qbench-results --junit-xml qbench-results/junit.xml)
          if [ -f main-results/results.json ]; then
            options+=(--baseline main-results)
          elif [ "$GITHUB_REF" = refs/heads/main ]; then
            # Anywhere else a max_regression gate with no baseline is an error: run this workflow on main first.
            options+=(--first-baseline)
            note="There are no results from main yet, so max_regression gates are skipped. This run makes the first."
            echo "::warning::$note"
            printf '> [!WARNING]\n> %s\n\n' "$note" >> "$GITHUB_STEP_SUMMARY"
          fi
          code=0
          qbench run "$SUITE" "${options[@]}" || code=$?
          # 0 and 1 both mean that every cell ran.
          if [ "$code" -le 1 ] && [ -f qbench-results/results.json ]; then
            mkdir -p main-results
            cp qbench-results/results.json main-results/
            echo "finished=true" >> "$GITHUB_OUTPUT"
          fi
          exit "$code"

      - name: Write the summary
        id: summary
        if: ${{ !cancelled() }}
        run: |
          if [ -f qbench-results/report.md ]; then
            cat qbench-results/report.md
          else
            echo "qbench wrote no report. The log of the step that failed says why."
          fi >> "$GITHUB_STEP_SUMMARY"

      - name: Upload the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: qbench-results-${{ github.run_attempt }}
          path: qbench-results
          if-no-files-found: ignore

      # Even when a gate failed: what was merged is the new reference, or one accepted regression would fail every
      # pull request after it.
      - name: Save main's results
        if: ${{ !cancelled() && github.ref == 'refs/heads/main' && steps.suite.outputs.finished == 'true' }}
        uses: actions/cache/save@v4
        with:
          path: main-results
          key: qbench-main-${{ env.RUN }}

      - name: Save measurements
        if: ${{ !cancelled() && steps.suite.outputs.finished == 'true' }}
        uses: actions/cache/save@v4
        with:
          path: ${{ env.QBENCH_CACHE }}
          key: qbench-measurements-${{ env.RUN }}

      - name: Save models and data
        if: ${{ !cancelled() && steps.suite.outputs.finished == 'true' && steps.models.outputs.cache-hit != 'true' }}
        uses: actions/cache/save@v4
        with:
          path: ${{ env.HF_HOME }}
          key: ${{ steps.models.outputs.cache-primary-key }}
