from analysis_utils.cli import main

main(prog_name="analysis-utils")
