"""Why a pair differs. A diagnosis never changes a verdict."""
