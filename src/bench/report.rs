//! Samples as a table, and as a page with plots.

use std::io::Write;

use anyhow::Result;
use plotters::{coord::Shift, prelude::*};
use tabwriter::TabWriter;

use super::{Sample, ServerCost};

const COLUMNS: [&str; 15] = [
    "WORKLOAD",
    "SIDE",
    "AGENTS",
    "DONE",
    "FAULTS",
    "RETRIES",
    "TIME",
    "MEDIAN",
    "P99",
    "CPU EACH",
    "BYTES EACH",
    "API WATCHES",
    "API CPU",
    "PROXY CPU",
    "PROXY RSS",
];

const COLORS: [RGBColor; 3] =
    [RGBColor(0xc2, 0x41, 0x0c), RGBColor(0x03, 0x69, 0xa1), RGBColor(0x57, 0x53, 0x4e)];

fn cells(sample: &Sample) -> [String; 15] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let cpu = |cost: Option<ServerCost>| or_dash(cost.map(|cost| time(cost.cpu_seconds)));
    let bytes_each = sample.bytes.checked_div(sample.operations).filter(|each| *each > 0);
    [
        sample.workload.clone(),
        sample.side.clone(),
        sample.agents.to_string(),
        sample.operations.to_string(),
        (sample.failed + sample.wrong).to_string(),
        sample.retries.to_string(),
        time(sample.seconds),
        time(sample.median_ms / 1e3),
        time(sample.p99_ms / 1e3),
        or_dash(sample.cpu_per_operation().filter(|_| sample.operations > 0).map(time)),
        or_dash(bytes_each.map(|each| each.to_string())),
        or_dash(sample.apiserver_watches.map(|watches| watches.to_string())),
        cpu(sample.apiserver),
        cpu(sample.proxy),
        or_dash(sample.proxy.map(|cost| format!("{} MiB", cost.peak_resident_bytes >> 20))),
    ]
}

/// Three significant digits, in a unit that suits.
pub fn time(seconds: f64) -> String {
    let (value, unit) = match seconds {
        1.0.. => (seconds, "s"),
        0.001.. => (seconds * 1e3, "ms"),
        _ => (seconds * 1e6, "µs"),
    };
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {unit}")
}

/// Lines up rows whose cells are separated by tabs.
pub fn align(rows: &str) -> String {
    let mut writer = TabWriter::new(Vec::new());
    let written = writer.write_all(rows.as_bytes());
    match (written, writer.into_inner()) {
        (Ok(()), Ok(aligned)) => String::from_utf8_lossy(&aligned).into(),
        // Writing to memory does not fail, and rows that are not lined up would still do.
        _ => rows.into(),
    }
}

pub fn table(samples: &[Sample]) -> String {
    let rows: String = samples.iter().map(|sample| cells(sample).join("\t") + "\n").collect();
    align(&format!("{}\n{rows}", COLUMNS.join("\t")))
}

/// One self-contained page. Its text is all ours, so none needs escaping.
pub fn html(samples: &[Sample]) -> Result<String> {
    let mut body = String::new();
    let mut workloads = Vec::new();
    for sample in samples {
        if !workloads.contains(&&sample.workload) {
            workloads.push(&sample.workload);
        }
    }
    for workload in workloads {
        let group = samples.iter().filter(|sample| sample.workload == *workload);
        let group = Vec::from_iter(group.cloned());
        body += &format!("<h2>{workload}</h2>{}", plots(&group)?);
        // The first column is the workload, which the heading gives.
        body += &format!("<table><tr><th>{}", COLUMNS[1..].join("<th>"));
        for sample in &group {
            body += &format!("<tr><td>{}", cells(sample)[1..].join("<td>"));
        }
        body += "</table>";
    }
    Ok(format!(
        "<!doctype html><meta charset=utf-8><title>kube-levee bench</title><style>\
         body{{font:15px system-ui;max-width:64em;margin:2em auto;padding:0 1em}}svg{{max-width:100%;height:auto}}\
         td,th{{text-align:right;padding:.2em .6em;white-space:nowrap}}th{{font-size:75%;color:#555}}</style>\
         <h1>kube-levee bench</h1><p>CPU EACH is per operation, of the process that agents talk to.{body}"
    ))
}

/// CPU and latency against the number of agents, for the samples of one workload, as SVG.
pub fn plots(samples: &[Sample]) -> Result<String> {
    let mut sides = samples.iter().map(|sample| &*sample.side);
    let other = sides.find(|side| *side != "direct").unwrap_or("proxy");
    let apiserver_cpu = |sample: &Sample| Some(sample.apiserver?.cpu_seconds);
    let proxy_cpu = |sample: &Sample| Some(sample.proxy?.cpu_seconds);
    let cpu = [
        PlotLine::new("apiserver, direct", samples, "direct", apiserver_cpu),
        PlotLine::new(other, samples, other, proxy_cpu),
        PlotLine::new(&format!("apiserver, behind {other}"), samples, other, apiserver_cpu),
    ];
    let latency = ["direct", other]
        .map(|side| PlotLine::new(side, samples, side, |sample| Some(sample.median_ms)));

    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (960, 320)).into_drawing_area();
        root.fill(&WHITE)?;
        let (left, right) = root.split_horizontally(480);
        draw_chart(&left, "CPU (s)", &cpu)?;
        draw_chart(&right, "median latency (ms)", &latency)?;
        root.present()?;
    }
    Ok(svg)
}

struct PlotLine {
    label: String,
    /// Each point is a number of agents, and the value for it.
    points: Vec<(f64, f64)>,
}

impl PlotLine {
    fn new(label: &str, samples: &[Sample], side: &str, value: fn(&Sample) -> Option<f64>) -> Self {
        let of_this_side = samples.iter().filter(|sample| sample.side == side);
        let points = of_this_side.filter_map(|sample| Some((sample.agents as f64, value(sample)?)));
        Self { label: label.into(), points: points.collect() }
    }
}

fn draw_chart(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    title: &str,
    lines: &[PlotLine],
) -> Result<()> {
    let points = lines.iter().flat_map(|line| &line.points);
    let right = points.clone().map(|(agents, _)| *agents).fold(1.0, f64::max);
    let top = points.map(|(_, value)| *value).fold(1e-3, f64::max);
    let mut chart = ChartBuilder::on(area)
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..right * 1.04, 0.0..top * 1.1)?;
    chart
        .configure_mesh()
        .x_desc("agents")
        .y_desc(title)
        .label_style(("sans-serif", 15))
        .x_labels(6)
        .y_labels(6)
        .max_light_lines(0)
        .x_label_formatter(&|agents| format!("{agents:.0}"))
        .bold_line_style(BLACK.mix(0.08))
        .draw()?;
    for (PlotLine { label, points }, color) in lines.iter().zip(COLORS) {
        let stroke = color.stroke_width(2);
        chart.draw_series(points.iter().map(|point| Circle::new(*point, 3, color.filled())))?;
        let line = chart.draw_series(LineSeries::new(points.iter().copied(), stroke))?;
        line.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], stroke));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .draw()?;
    Ok(())
}
