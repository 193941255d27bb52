"""The signal columns of `decisions/`, which `curate` writes and the labelling app reads."""

# By signal name. A positive value favors the row's chosen response.
GAP_COLUMNS = {"gold model": "gold_model_gap", "best model": "best_model_gap", "siblings": "siblings_lead"}
# The column of any other signal, except the judges' probability `judges_p`, is this prefix and its name.
OTHER_GAP_PREFIX = "gap:"
