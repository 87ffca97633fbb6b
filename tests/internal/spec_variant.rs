//! Variant specs: expressions, requirements and the configurations that follow.

use super::spec_format::assert_refused;
use crate::spec::{Facts, Operation, Variant};

pub const VARIANT: &str = r#"version = 1
name = "sample"
summary = "A variant for tests"
operations = ["matmul", "moe_down"]
core = "cores/sample.cu.tera"
input = "int8"
features = ["async_copy"]

[axes]
split = [4, 0, 1, 2]
rows = [16, 32]

[derived]
threads = "sources * split * 32"
each = "steps / split"
slices = 1
cost = "each * rows"

[[require]]
that = "threads * rows <= 2048"
because = "the block is too large"

[[require]]
that = "split > 0"
because = "no warps"

[[require]]
that = "steps % split == 0"
because = "warps would be uneven"
"#;

fn facts(sources: i64, steps: i64) -> Facts {
    Facts {
        sources,
        steps,
        ..Facts::default()
    }
}

#[test]
fn configurations_come_in_axis_order_with_their_defaults() {
    let variant = Variant::parse("sample.toml", VARIANT).unwrap();
    let found = variant.configurations(&facts(1, 8)).unwrap();
    let axes = found.iter().map(|one| (one.axes[0].1, one.axes[1].1));
    assert_eq!(
        Vec::from_iter(axes),
        [(4, 16), (1, 16), (1, 32), (2, 16), (2, 32)]
    );
    let values = found[0]
        .values
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    assert_eq!(
        Vec::from_iter(values).join(" "),
        "columns=1 core_bytes=0 cost=32 each=2 inline=1 resident=1 rows=16 slices=1 split=4 threads=128"
    );
}

#[test]
fn each_reason_for_rejection_is_given_once() {
    let variant = Variant::parse("sample.toml", VARIANT).unwrap();
    assert_eq!(variant.configurations(&facts(8, 3)).unwrap(), []);
    let reasons = [
        "warps would be uneven",
        "no warps",
        "the block is too large",
    ];
    assert_eq!(variant.unmet(&facts(8, 3)), reasons);
}

#[test]
fn a_spec_may_use_extra_registers_or_keep_the_name_for_itself() {
    let facts = Facts {
        extra_registers: 12,
        ..facts(1, 8)
    };
    let cost = |text: String| {
        let variant = Variant::parse("sample.toml", &text).unwrap();
        variant.configurations(&facts).unwrap()[0].values["cost"]
    };
    assert_eq!(cost(VARIANT.replace("each * rows", "extra_registers")), 12);
    let own = VARIANT.replace("each ", "extra_registers ");
    assert_eq!(cost(own), 32);
}

#[test]
fn an_unguarded_division_names_its_line_and_values() {
    let variant = Variant::parse("sample.toml", &VARIANT.replace("split > 0", "1")).unwrap();
    let error = variant
        .configurations(&facts(1, 8))
        .unwrap_err()
        .to_string();
    assert!(
        error.starts_with("sample.toml:28: division by zero, split = 0, steps = 8"),
        "{error}"
    );
}

#[test]
fn expressions_follow_integer_arithmetic() {
    let evaluate = |expression: &str| {
        let variant = Variant::parse("sample.toml", &VARIANT.replace("each * rows", expression));
        let found = variant.unwrap().configurations(&facts(1, 8));
        found.map(|found| found[0].values["cost"])
    };
    for (expression, expected) in [
        ("2 + 3 * 4 - 1 - 1", 12),
        ("100 / 10 / 3 % 2", 1),
        ("-7 / 2 * 10 + -7 % 2", -31),
        (
            "ceil_div(7, 2) * 100 + ceil_div(8, 2) * 10 + ceil_div(-7, 2)",
            437,
        ),
        ("ceil_div(-7, -2)", 4),
        ("min(steps, 3) - max(-(1), -2)", 4),
        ("1 || 0 && 0", 1),
        (
            "(1 < 1) + (1 <= 1) + (2 > 1) + (1 >= 2) + (1 != 2) + (1 + 1 == 2)",
            4,
        ),
        ("(0 && 1 / 0) + (5 || 1 / 0) + (2 && 3)", 2),
    ] {
        assert_eq!(evaluate(expression).unwrap(), expected, "{expression}");
    }
    for overflows in [
        "9223372036854775807 + 1",
        "ceil_div(-9223372036854775807 - 1, -1)",
    ] {
        assert!(
            evaluate(overflows)
                .unwrap_err()
                .to_string()
                .contains(":17: overflow")
        );
    }
}

#[test]
fn bad_variants_are_refused() {
    let cost = "each * rows";
    let (deep, long) = ("(".repeat(100), "1 + ".repeat(10_000));
    let many = format!("{:?}", Vec::from_iter(0..20_000));
    let edits = [
        ["\"moe_down\"", "\"conv\"", "", "moe_gate_up"],
        ["[\"matmul\", \"moe_down\"]", "[]", "", "at least one"],
        ["\"int8\"", "\"int4\"", "", "f16"],
        ["async_copy", "tma", "", "warp_reduce"],
        ["[16, 32]", "[]", "", "one or more"],
        ["[16, 32]", "[16, 16]", "", "once"],
        ["[16, 32]", &many, "", "combinations"],
        ["rows = [", "steps = [", "", "already"],
        ["slices = 1", "split = 1", "", "already"],
        ["slices = 1", "", "name =", "`slices` must be"],
        ["slices = 1", "slices = true", "", "expected an integer"],
        ["steps / split", "cost", "", "unknown name `cost`"],
        ["split > 0", "spilt > 0", "", "unknown name `spilt`"],
        ["because = \"no warps\"", "why = \"\"", "", "unknown field"],
        [cost, "each *", "", "before the end"],
        [cost, "each rows", "", "expected an operator"],
        [cost, "each << 1", "", "found `<<`"],
        [cost, "1 < each < 3", "", "do not chain"],
        [cost, "abs(each)", "", "ceil_div"],
        [cost, "min(each)", "", "expected `,`"],
        [cost, "0x10", "", "decimal"],
        [cost, "each * 0.5", "", "whole numbers"],
        [cost, &deep, "", "nests"],
        [cost, &long, "", "tokens"],
    ];
    assert_refused(Variant::parse, VARIANT, &edits);
}

#[test]
fn an_operation_has_one_name_everywhere() {
    for operation in Operation::ALL {
        assert_eq!(serde_json::to_value(operation).unwrap(), operation.name());
        let shouted = operation.to_string().to_uppercase();
        assert_eq!(shouted.parse::<Operation>().unwrap(), operation);
    }
}
