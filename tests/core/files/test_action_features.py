"""A table of the actions' features, and how it follows its log."""

import numpy as np
import pandas as pd
import pytest

import opegym

ROWS = pd.DataFrame({"item": ["pen", "cup", "pen", "mug"], "reward": [1.0, 0.0, 2.0, 3.0]})
ITEMS = pd.DataFrame(
    {
        "price": [1.0, np.nan, 3.0, 8.0],
        "kind": ["desk", "home", "home", "home"],
        "title": ["A pen", "A mug", "A cup", "A bowl"],
    },
    index=["pen", "mug", "cup", "bowl"],
)
NAMES = ("price", "price is missing", "kind=desk", "kind=home")
VALUES = [[8, 0, 0, 1], [3, 0, 0, 1], [4, 1, 0, 1], [1, 0, 1, 0]]


def read(items=ITEMS, rows=ROWS, **keywords):
    return opegym.read_log(rows, action="item", action_features=items, **keywords)


def test_features_follow_the_action_space_which_gains_the_unseen_items():
    log = read()
    assert log.info.action_space.labels == ("bowl", "cup", "mug", "pen")
    assert log.to_pandas()["action"].tolist() == ROWS["item"].tolist()
    assert log.info.action_features.names == NAMES
    assert log.info.action_features.values.tolist() == VALUES
    assert "Column 'title' is left out" in " ".join(log.info.notes)
    assert not log.info.action_features.values.flags.writeable


def test_every_source_and_copy_has_the_same_features(tmp_path):
    ITEMS.to_csv(tmp_path / "items.csv")
    ITEMS.to_parquet(tmp_path / "items.parquet")
    ROWS.to_parquet(tmp_path / "rows.parquet")
    log, folder = read(), tmp_path / "shards"
    log[:2].save(folder / "0.parquet")
    log[2:].save(folder / "1.parquet")
    copies = [
        read(tmp_path / "items.csv"),
        read(tmp_path / "items.parquet"),
        read(ITEMS.assign(item=ITEMS.index).reset_index(drop=True)),
        opegym.scan_log(tmp_path / "rows.parquet", action="item", action_features=ITEMS),
        opegym.read_log(folder / "0.parquet"),
        opegym.read_log(folder, horizon=1),
        opegym.scan_log(folder),
        opegym.read_log(opegym.read_log(ROWS, action="item"), action_features=ITEMS),
    ]
    for copy in copies:
        assert copy.info.action_features == log.info.action_features
        assert copy.info.action_space == log.info.action_space


def test_declared_actions_choose_and_order_the_rows():
    actions = ["pen", "cup", "mug"]
    for log in (read(actions=actions), opegym.read_log(read(), actions=actions)):
        assert log.info.action_features.values[:, 0].tolist()[:2] == [1, 3]


def test_vectors_and_categories_of_numbered_items():
    items = pd.DataFrame({"v": [[0.5, 1], [2, 3], [4, 5]], "shop": pd.Categorical([7, 9, 7])})
    features = read(items, ROWS.assign(item=[2, 0, 0, 2])).info.action_features
    assert features.names == ("v_0", "v_1", "shop=7", "shop=9")
    assert features.values.tolist() == [[0.5, 1, 1, 0], [2, 3, 0, 1], [4, 5, 1, 0]]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        (ITEMS.drop("cup"), "none for 'cup'"),
        (pd.concat([ITEMS, ITEMS[:1]]), "An earlier row describes"),
        (ITEMS.assign(price=np.inf), "finite"),
        (ITEMS[["title"]], "No column holds numbers"),
        (ITEMS.assign(size=["1", "2", "#DIV/0!", "4"]), "Expected a number"),
        (ITEMS.rename({"bowl": "Total"}), "sum up the others"),
        (ITEMS[:0], "no rows"),
        (ITEMS.reset_index(names="sku"), r"set_index\('sku'\)"),
        (np.eye(4), "Expected a data frame"),
    ],
)
def test_a_bad_table_is_refused(items, words):
    with pytest.raises(opegym.OpegymError, match=f"In action_features: .*{words}"):
        read(items)


def test_an_allowed_action_needs_features_and_a_dose_has_none():
    with pytest.raises(opegym.OpegymError, match="none for 'ink'"):
        read(rows=ROWS.assign(action_mask="pen|cup|mug|ink"))
    with pytest.raises(opegym.OpegymError, match="single labels"):
        read(rows=ROWS.assign(item=[0.5, 1, 2, 3]))
