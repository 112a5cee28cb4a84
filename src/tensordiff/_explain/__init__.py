"""Why a pair differs, and where a trace first goes wrong. A diagnosis never changes a verdict."""
