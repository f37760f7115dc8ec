//! Apps that have no file: the one of `run -- CMD`, and the one made from `./code` and `./mr-code`.

use crate::app::{AppFile, DEFAULT_APP_FILE, name_of_dir, read_app_text};
use crate::command_name::name_of_command;
use crate::git::{Checkouts, hide_credentials, work_tree};
use crate::placeholders::{check_command, has_own_placeholders};
use crate::reader::Reader;
use crate::variables::Variables;
use crate::{Context, Report};
use scalebox_model::*;

const MODULE: &str = "main";
const ROUTER: &str = "main-router";

/// `run -- CMD ARGS…`.
#[derive(Clone, Debug, Default)]
pub struct CommandApp {
    pub argv: Vec<String>,
    pub syntax: LineSyntax,
    /// None is one that is made from the command.
    pub name: Option<String>,
    pub cluster: Option<String>,
    /// None is as many as there are free CPUs.
    pub slots: Option<u32>,
    pub is_host_bound: bool,
    pub retry_rules: RetryRules,
    pub max_failures: Option<MaxFailures>,
    pub task_max_seconds: Option<f64>,
    /// Its `slot_req`.
    pub resources: Resources,
    pub skips_sync: bool,
}

impl CommandApp {
    pub fn build(self, context: &Context, report: &mut Report) -> Option<AppSpec> {
        let mut argv = self.argv;
        let program = name_of_command(&argv);
        if argv.first().is_none_or(String::is_empty) {
            report.error(None, "no command follows `--`");
        }
        if self.slots.is_some_and(|slots| slots == 0 || slots > limits::SLOTS_PER_RULE) {
            report.error(None, format!("--slots must be from 1 to the limit of {}", limits::SLOTS_PER_RULE));
        }
        let syntax = LineSyntax { only_body: has_own_placeholders(&argv), ..self.syntax };
        if argv.iter().all(|word| syntax.parse(word).placeholders().next().is_none()) {
            argv.push("{}".into());
        }
        let marked: Vec<_> = argv.iter().map(|word| syntax.marked(word)).collect();
        check_command(&marked, report);
        if self.slots.is_none()
            && self.resources.contains_key(CPU)
            && self.resources.values().all(|amount| amount.0 == 0)
        {
            report.error(None, "tasks that claim nothing need a bound: give --slots, or a --cpu above 0");
        }
        let cluster = self.cluster.unwrap_or(LOCAL_CLUSTER.into());
        let output = OutputPolicy { whole_stdout: true, ..OutputPolicy::default() };
        let task_max_seconds = self.task_max_seconds.filter(|seconds| *seconds > 0.0);
        let mode = if self.is_host_bound { DistMode::HostBound } else { DistMode::Default };
        let module = ModuleSpec {
            name: MODULE.into(),
            cluster: cluster.clone(),
            launch: Launch {
                spliced: splices(&marked),
                line: Some(syntax),
                run: Some(Run::Argv(argv)),
                task_max_seconds,
                skips_sync: self.skips_sync,
                output,
                ..Launch::default()
            },
            slots: Slots { unclaimed: self.slots, ..Slots::default() },
            needs: Needs { resources: self.resources, ..Needs::default() },
            routing: Routing { mode, ..Routing::default() },
            faults: Faults { retry_rules: self.retry_rules, max_failures: self.max_failures, ..Faults::default() },
            ..ModuleSpec::default()
        };
        let mut variables = load_variables(context, report);
        variables.check_named_files(report);
        let mut submitter = Submitter { overrides_platform: true, ..variables.submitter(report) };
        variables.report_faults(report);
        // An outer job's would hide those of these tasks.
        submitter.environment.retain(|(name, _)| JOB_VARIABLES.iter().all(|own| **name != **own));
        let name = self.name.or(program)?;
        let modules = vec![module];
        let mut app = AppSpec {
            name,
            cluster,
            modules,
            submitter,
            invocation: variables.invocation,
            every_line_is_a_task: true,
            ..AppSpec::default()
        };
        work_tree::add_commits(&mut app, &context.working_dir);
        report.accept(app)
    }
}

fn load_variables<'a>(context: &'a Context<'a>, report: &mut Report) -> Variables<'a> {
    Variables::load(context, &context.working_dir, &context.working_dir, report)
}

/// The flags of `run` where there is no app file. Each field is the flag of its name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CodeApp {
    pub app_name: Option<String>,
    pub cluster: Option<String>,
    pub image_name: Option<String>,
    pub code_path: Option<String>,
    pub slot_regex: Option<String>,
    pub mr_image_name: Option<String>,
    pub mr_code_path: Option<String>,
}

impl CodeApp {
    pub fn build(&self, context: &Context, report: &mut Report) -> Option<AppFile> {
        let mut variables = load_variables(context, report);
        let text = self.write(context, &mut variables, report)?;
        let (dir, checkouts) = (context.working_dir.clone(), Checkouts::new(context));
        let mut reader = Reader { context, report, file: None, dir, checkouts, module_names: Vec::new() };
        let mut file = read_app_text(&mut reader, &text, &mut variables)?;
        file.app.iter_mut().for_each(|app| work_tree::add_commits(app, &context.working_dir));
        Some(file)
    }

    /// `--print-yaml`: the app file that these flags stand for.
    pub fn yaml(&self, context: &Context, report: &mut Report) -> Option<String> {
        let text = self.write(context, &mut load_variables(context, report), report)?;
        report.accept(hide_credentials(&text))
    }

    fn write(&self, context: &Context, variables: &mut Variables, report: &mut Report) -> Option<String> {
        let code = |flag: &Option<String>, usual: &str| {
            flag.clone().or_else(|| context.working_dir.join(usual).is_dir().then(|| usual.into()))
        };
        let passed: Vec<_> = variables.file_values().into_iter().map(|(name, _)| name).collect();
        let router = module_yaml(ROUTER, &self.mr_image_name, code(&self.mr_code_path, "./mr-code"), None, &passed);
        let slots = self.slot_regex.as_deref();
        let module = module_yaml(MODULE, &self.image_name, code(&self.code_path, "./code"), slots, &passed);
        if router.is_none() && module.is_none() {
            let message = format!(
                "there is no {DEFAULT_APP_FILE}, ./code or ./mr-code in {}; name an app, or give a command after `--`",
                context.working_dir.display()
            );
            report.error(None, message);
            return None;
        }
        let name = self.app_name.clone().unwrap_or_else(|| name_of_dir(&context.working_dir));
        let cluster = self.cluster.as_deref().unwrap_or(LOCAL_CLUSTER);
        let mut text = format!("name: {}\ncluster: {}\n", scalar(&name), scalar(cluster));
        if router.is_some() {
            text += &format!("parameters:\n  main_router: {ROUTER}\n");
        }
        Some(text + "modules:\n" + &router.unwrap_or_default() + &module.unwrap_or_default())
    }
}

/// None if there is neither an image nor code. `passed` are the names that env files define.
fn module_yaml(
    name: &str,
    image: &Option<String>,
    code: Option<String>,
    slots: Option<&str>,
    passed: &[String],
) -> Option<String> {
    let image = image.as_deref().or(code.as_ref().map(|_| ImageKind::STOCK_NAME))?;
    let mut text = format!("  {name}:\n    base_image: {}\n", scalar(image));
    if let Some(code) = code {
        text += &format!("    arguments:\n      code_path: {}\n", scalar(&code));
    }
    // A container inherits nothing from the submitter.
    if ImageKind::of(image) == ImageKind::Other && !passed.is_empty() {
        text += "    environments:\n";
        text.extend(passed.iter().map(|name| format!("      - {name}=${{{name}}}\n")));
    }
    Some(text + &format!("    slots:\n      - {}\n", scalar(slots.unwrap_or(HEAD_HOST))))
}

/// A scalar that reads back as `text`.
fn scalar(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "./_-".contains(c))
        && text.starts_with(|c| c != '-')
        && !text.eq_ignore_ascii_case("null");
    if is_plain { text.into() } else { serde_json::Value::from(text.replace('$', "$$")).to_string() }
}
