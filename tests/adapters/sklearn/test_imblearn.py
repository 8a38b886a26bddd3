"""The pipelines of imbalanced-learn."""

from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.pipeline import make_pipeline
from sklearn.ensemble import GradientBoostingClassifier

from tests.cases.raw_tables import build_default_steps, check_steps, make_houses


def test_samplers_do_not_affect_explanation():
    X, price = make_houses()
    model = make_pipeline(
        RandomOverSampler(), build_default_steps(), SMOTE(), GradientBoostingClassifier(n_estimators=8)
    )
    check_steps(model.fit(X, price > 7), X, model.decision_function)
