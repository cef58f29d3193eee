//! The JSON, text and errors of optimizers, schedules and initialisers.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sparsewire_store::optim::{Init, Optimizer, Registry, Schedule};

#[track_caller]
fn assert_json<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T, json: &str) {
    assert_eq!(serde_json::to_string(&value).unwrap(), json);
    assert_eq!(serde_json::from_str::<T>(json).unwrap(), value);
}

#[test]
fn the_json_in_checkpoints_never_changes() {
    assert_json(
        Optimizer::sgd(0.1).momentum(0.9).nesterov(true),
        r#"{"rule":"sgd","lr":0.1,"momentum":0.9,"nesterov":true}"#,
    );
    assert_json(Optimizer::replace(), r#"{"rule":"replace"}"#);
    assert_json(
        Optimizer::custom("mine").param("k", 2.0),
        r#"{"rule":"mine","k":2.0}"#,
    );
    assert_json(
        Schedule::piecewise(&[3], &[1.0, 0.5]).warmup(2),
        r#"{"kind":"piecewise","boundaries":[3.0],"values":[1.0,0.5],"warmup":2.0}"#,
    );
    assert_json(Init::default(), r#"{"kind":"zeros"}"#);
    assert_json(Init::constant(0.5), r#"{"kind":"constant","value":0.5}"#);
    assert_json(
        Init::uniform(0.0, 1.0, 7),
        r#"{"kind":"uniform","low":0.0,"high":1.0,"seed":7}"#,
    );
    assert_json(
        Init::normal(0.0, 0.01, u64::MAX),
        r#"{"kind":"normal","mean":0.0,"std":0.01,"seed":18446744073709551615}"#,
    );
}

/// The JSON leaves defaults out, so changing one would change saved tables.
#[test]
fn defaults_never_change() {
    for json in [
        r#"{"rule":"sgd","momentum":0,"weight_decay":0,"decoupled_decay":0,"rescale":1}"#,
        r#"{"rule":"adagrad","eps":1e-10,"initial_accumulator":0,"lazy":false}"#,
        r#"{"rule":"adam","beta1":0.9,"beta2":0.999,"eps":1e-8,"correct_eps":true}"#,
        r#"{"rule":"lazy_adam","correct_eps":false}"#,
        r#"{"rule":"adamw","weight_decay":0.01}"#,
        r#"{"rule":"ftrl","l1":0,"l2":0,"beta":0,"lr_power":-0.5,"initial_accumulator":0.1}"#,
        r#"{"rule":"rmsprop","alpha":0.99,"eps":1e-8,"momentum":0,"centered":false}"#,
        r#"{"rule":"adadelta","lr":1,"rho":0.9,"eps":1e-6}"#,
        r#"{"rule":"signum","momentum":0.9}"#,
    ] {
        let spelt_out: Optimizer = serde_json::from_str(json).unwrap();
        assert_eq!(spelt_out, Optimizer::custom(spelt_out.name()));
    }
}

#[test]
fn definitions_display_compactly() {
    assert_eq!(
        Optimizer::adam(0.01).eps(1e-6).to_string(),
        "adam(lr=0.01, eps=1e-6)"
    );
    assert_eq!(
        Schedule::cosine(100, 0.1).to_string(),
        "cosine(end=0.1, steps=100)"
    );
    assert_eq!(
        Init::normal(0.0, 0.01, 7).to_string(),
        "normal(mean=0.0, std=0.01, seed=7)"
    );
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    let rule = |optimizer| Registry::default().rule(&optimizer).err();
    let schedule = |schedule| Registry::default().schedule(&schedule).err();
    let mxnet = |text| Optimizer::from_mxnet(text).err();
    for (error, words) in [
        (rule(Optimizer::sgd(-0.1)), "`lr` must be"),
        (rule(Optimizer::sgd(f64::NAN)), "not NaN"),
        (rule(Optimizer::sgd(1e300)), "`lr` must be a finite"),
        (
            rule(Optimizer::sgd(0.1).l1(0.0)),
            "sgd has no parameter `l1`; it has lr, momentum",
        ),
        (
            rule(Optimizer::sgd(0.1).nesterov(true)),
            "needs a `momentum`",
        ),
        (
            rule(Optimizer::sgd(0.1).param("lazy", 1.0)),
            "`lazy` must be true or false",
        ),
        (rule(Optimizer::sgd(0.1).clip(0.0)), "`clip`"),
        (
            rule(Optimizer::adam(0.1).beta2(1.0)),
            "`beta2` must be at least 0 and below 1",
        ),
        (rule(Optimizer::adam(0.1).eps(0.0)), "`eps`"),
        (rule(Optimizer::custom("mine").param("k", f64::NAN)), "`k`"),
        (
            rule(Optimizer::custom("mine").param("rule", 1.0)),
            "`rule` is reserved",
        ),
        (Optimizer::named("adagrad", [("rho", 0.5)]).err(), "`rho`"),
        (
            schedule(Schedule::exponential(0.5).interval(0)),
            "`interval`",
        ),
        (
            schedule(Schedule::cosine(10, 0.0).staircase(true)),
            "no parameter `staircase`",
        ),
        (
            schedule(Schedule::custom("noam")),
            "needs a value for `d_model`",
        ),
        (
            schedule(Schedule::piecewise(&[3, 3], &[1.0; 3])),
            "must increase",
        ),
        (schedule(Schedule::piecewise(&[3], &[1.0])), "so 2, not 1"),
        (Init::constant(f64::NAN).validate().err(), "`value`"),
        (
            Init::uniform(1.0, 0.0, 0).validate().err(),
            "`low` must not exceed `high`",
        ),
        (Init::uniform(-3e38, 3e38, 0).validate().err(), "distance"),
        (Init::normal(0.0, -1.0, 0).validate().err(), "`std`"),
        (Init::normal(0.0, 1e38, 0).validate().err(), "`std`"),
        (mxnet("lr=0.1"), "`opt_type` is missing"),
        (mxnet("opt_type=lamb"), "`lamb`; known: sgd, ccsgd"),
        (
            mxnet("opt_type=sgd\nbeta1=0.9"),
            "no parameter `beta1`; it has clip_gradient",
        ),
        (
            mxnet("opt_type=sgd\nlr=fast"),
            "`lr` must be a number, not `fast`",
        ),
        (mxnet("opt_type=sgd\nlr=inf"), "`lr` must be a finite"),
        (mxnet("opt_type=sgd\nlr"), "name=value"),
    ] {
        let message = error
            .unwrap_or_else(|| panic!("no error for {words}"))
            .to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn mxnet_lines_may_have_float_suffixes_spaces_and_any_order() {
    let text = "lr = 0.5f\r\n\r\nwd=0.f\nopt_type=ccSGD\nclip_gradient=-1\nmomentum=9e-1F\n";
    let want = Optimizer::sgd(0.5).momentum(0.9).lr_in_momentum(true);
    assert_eq!(Optimizer::from_mxnet(text).unwrap(), want);
    let nag = Optimizer::from_mxnet(&text.replace("ccSGD", "nag")).unwrap();
    assert_eq!(nag, want.nesterov(true));
    assert!(
        !Optimizer::from_mxnet("opt_type=rmsprop")
            .unwrap()
            .flag("centered")
    );
    assert_eq!(
        Optimizer::from_mxnet("opt_type=rmsprop")
            .unwrap()
            .number("momentum"),
        Some(0.0)
    );
    assert_eq!(
        Optimizer::from_mxnet("opt_type=ftrl\nwd=0.5")
            .unwrap()
            .number("l2"),
        Some(0.25)
    );
}
