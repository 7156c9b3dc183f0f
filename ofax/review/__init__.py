"""`ofax review`: a person checks the rows that a model doubts, and the result can be sharded."""
