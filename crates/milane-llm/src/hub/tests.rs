use serde_json::json;
use tempfile::TempDir;

use super::mock::Hub;
use super::*;

const SIZE: usize = 10_000;

struct Setup {
    hub: Hub,
    settings: Settings,
    _home: TempDir,
}

fn weights() -> Vec<u8> {
    (0..SIZE).map(|it| (it * 7) as u8).collect()
}

impl Setup {
    fn new() -> Self {
        let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
        let variable = |name: &str| match name {
            "HF_ENDPOINT" => Some(hub.address.clone()),
            "HF_TOKEN" => Some("secret".into()),
            "HF_HUB_DISABLE_PROGRESS_BARS" => Some("1".into()),
            _ => None,
        };
        let settings = Settings::from_variables(variable, home.path().into());
        hub.state().commit = "a".repeat(40);
        let setup = Self {
            hub,
            settings,
            _home: home,
        };
        setup.serve(
            Config::FILE,
            Config::preset("tiny").unwrap().to_json().to_string(),
        );
        setup.serve(Weights::FILE, weights());
        setup
    }

    fn serve(&self, name: &str, content: impl Into<Vec<u8>>) {
        self.hub.state().files.insert(name.into(), content.into());
    }

    fn shard(&self, names: [&str; 2]) {
        self.hub.state().files.remove(Weights::FILE);
        self.serve(
            Weights::INDEX,
            json!({"weight_map": {"a": names[0], "b": names[1]}}).to_string(),
        );
    }

    fn fetch(&self, id: &str) -> Result<Snapshot> {
        fetch(&self.settings, &ModelId::parse(id).unwrap(), Wanted::Model)
    }

    fn fetch_weights(&self) -> Vec<u8> {
        fs::read(self.fetch("owner/name").unwrap().path.join(Weights::FILE)).unwrap()
    }

    fn error(&self) -> String {
        self.fetch("owner/name").err().unwrap().to_string()
    }

    /// Where each download from the store began.
    fn starts(&self) -> Vec<Option<usize>> {
        let requests = std::mem::take(&mut self.hub.state().requests);
        requests
            .iter()
            .filter(|it| it.to_store)
            .map(|it| it.start)
            .collect()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.settings.cache.join("models--owner--name").join(path)
    }
}

#[test]
fn a_model_lands_in_the_standard_cache_and_is_fetched_once() {
    let setup = Setup::new();
    assert_eq!(setup.fetch_weights(), weights());
    let commit = fs::read_to_string(setup.cached("refs/main")).unwrap();
    assert_eq!(commit, "a".repeat(40));
    let link = setup.cached(&format!("snapshots/{commit}/model.safetensors"));
    let blobs = setup.cached("blobs").canonicalize().unwrap();
    assert!(link.canonicalize().unwrap().starts_with(blobs));
    assert!(
        setup
            .cached(&format!(".no_exist/{commit}/tokenizer.json"))
            .exists()
    );
    assert_eq!(setup.starts(), [None]);
    assert_eq!(setup.fetch_weights(), weights());
    assert!(setup.hub.state().requests.is_empty());
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_store() {
    let setup = Setup::new();
    setup.fetch_weights();
    let requests = setup.hub.state().requests.clone();
    assert!(requests.iter().any(|it| it.to_store));
    for request in requests {
        assert_eq!(
            request.token.as_deref(),
            (!request.to_store).then_some("secret"),
            "{request:?}"
        );
    }
}

#[test]
fn a_download_goes_on_where_it_broke_off_also_in_a_later_run() {
    let setup = Setup::new();
    setup.hub.state().breaks = vec![0, 0, 0, 0, 1000, 3000];
    let error = setup.error();
    assert!(
        error.contains("owner/name: model.safetensors: the download broke off"),
        "{error}"
    );
    assert!(!setup.cached("refs/main").exists());
    assert_eq!(setup.starts()[..3], [None, Some(3000), Some(4000)]);
    assert_eq!(setup.fetch_weights(), weights());
    assert_eq!(setup.starts(), [Some(4000)]);
}

#[test]
fn a_server_that_ignores_ranges_sends_the_whole_file_again() {
    let setup = Setup::new();
    setup.hub.state().breaks = vec![3000];
    setup.hub.state().ignores_ranges = true;
    assert_eq!(setup.fetch_weights(), weights());
}

#[test]
fn a_download_with_the_wrong_hash_is_deleted() {
    let setup = Setup::new();
    setup.hub.state().corrupts = true;
    assert!(
        setup
            .error()
            .contains("model.safetensors: the download does not match the Hub's hash")
    );
    assert_eq!(
        fs::read_dir(setup.cached("blobs")).unwrap().count(),
        1,
        "only config.json stays"
    );
}

#[test]
fn damage_in_the_part_from_an_earlier_run_costs_one_more_download() {
    let setup = Setup::new();
    setup.hub.state().corrupts = true;
    setup.hub.state().breaks = vec![0, 0, 0, 0, 3000];
    setup.error();
    setup.starts();
    setup.hub.state().corrupts = false;
    assert_eq!(setup.fetch_weights(), weights());
    assert_eq!(setup.starts(), [Some(3000), None]);
}

#[test]
fn a_busy_hub_is_asked_again_and_a_refusal_says_what_to_do() {
    for (refusals, advice) in [
        (
            vec![(401, "x-error-code: RepoNotFound")],
            "check the name, and HF_TOKEN",
        ),
        (vec![(403, "x-error-code: GatedRepo")], "accept its terms"),
        (
            vec![(404, "x-error-code: RevisionNotFound")],
            "no such revision",
        ),
        (vec![(503, "server: busy"); 4], "try again"),
        (
            vec![(429, "ratelimit: \"resolvers\";r=0;t=900")],
            "try again in 900 seconds",
        ),
        (vec![(429, "retry-after: 0"); 4], "rate limit"),
        (
            vec![(403, "x-error-message: Access is disabled.")],
            "Access is disabled.",
        ),
        (
            vec![(302, "location: /again"); 10],
            "redirected over 10 times",
        ),
        (vec![(200, "server: a login page")], "is HF_ENDPOINT a Hub?"),
    ] {
        let setup = Setup::new();
        setup.hub.state().refusals = refusals;
        let error = setup.error();
        assert!(
            error.starts_with("owner/name: ") && error.contains(advice),
            "{error}"
        );
        assert!(!error.contains("secret"));
        setup.hub.state().refusals = vec![(429, "retry-after: 0"), (500, "server: busy")];
        assert_eq!(setup.fetch_weights(), weights());
    }
}

#[test]
fn only_the_hubs_own_word_marks_a_file_as_absent() {
    let setup = Setup::new();
    setup.hub.state().refusals = vec![(404, "server: a mirror"); 3];
    let id = format!("owner/name@{}", "a".repeat(40));
    assert!(setup.fetch(&id).is_err());
    assert!(setup.fetch(&id).is_ok());
}

#[test]
fn shards_are_fetched_and_may_not_name_other_places() {
    let setup = Setup::new();
    setup.shard(["1.safetensors", "2.safetensors"]);
    setup.serve("1.safetensors", "one");
    assert!(setup.error().ends_with("has no 2.safetensors"));

    let setup = Setup::new();
    setup.shard(["1.safetensors", "2.safetensors"]);
    setup.serve("1.safetensors", "one");
    setup.serve("2.safetensors", "two");
    let snapshot = setup.fetch("owner/name").unwrap().path;
    assert_eq!(fs::read(snapshot.join("2.safetensors")).unwrap(), b"two");

    let setup = Setup::new();
    setup.shard(["../1.safetensors"; 2]);
    assert!(setup.error().contains("not a file of the model"));
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let setup = Setup::new();
    setup.serve(Config::FILE, r#"{"model_type": "mamba"}"#);
    assert!(setup.error().contains("\"mamba\" is not supported"));
    assert_eq!(setup.starts(), []);
}

#[test]
fn a_named_branch_is_updated_and_offline_asks_nothing() {
    let mut setup = Setup::new();
    setup.settings.offline = true;
    assert!(setup.error().contains("HF_HUB_OFFLINE"));
    setup.settings.offline = false;
    setup.fetch_weights();
    setup.hub.state().commit = "b".repeat(40);
    assert_eq!(setup.fetch("owner/name").unwrap().commit, "a".repeat(40));
    assert_eq!(
        setup.fetch("owner/name@main").unwrap().commit,
        "b".repeat(40)
    );
    assert_eq!(
        setup.starts(),
        [None],
        "unchanged weights are shared between commits"
    );
    setup.settings.offline = true;
    assert_eq!(
        setup.fetch("owner/name@main").unwrap().commit,
        "b".repeat(40)
    );
    assert!(setup.hub.state().requests.is_empty());
}

#[test]
fn the_variables_have_their_usual_priorities() {
    let home = tempfile::tempdir().unwrap();
    let with = |variables: &[(&str, &str)]| {
        let lookup = |name: &str| {
            variables
                .iter()
                .find(|it| it.0 == name)
                .map(|it| it.1.to_owned())
        };
        Settings::from_variables(lookup, home.path().into())
    };
    assert_eq!(with(&[]).cache, home.path().join(".cache/huggingface/hub"));
    assert_eq!(
        with(&[("XDG_CACHE_HOME", "~/x")]).cache,
        home.path().join("x/huggingface/hub")
    );
    assert_eq!(
        with(&[("HF_HOME", "~/h"), ("HF_HUB_CACHE", "~/c")]).cache,
        home.path().join("c")
    );
    fs::write(home.path().join("token"), "saved\n").unwrap();
    assert_eq!(with(&[("HF_HOME", "~/")]).token.unwrap(), "saved");
    assert_eq!(
        with(&[("HF_HOME", "~/"), ("HF_TOKEN", "given")])
            .token
            .unwrap(),
        "given"
    );
    assert_eq!(
        with(&[
            ("HF_TOKEN", "given"),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "on")
        ])
        .token,
        None
    );
}
