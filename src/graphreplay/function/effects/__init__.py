"""Turns a captured call's Python results and writes into the expressions that each replay evaluates."""
