"""The kinds of panel that the dashboard is made of, on Grafana's foundation SDK."""

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as choice
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")


def _panel(builder, title, description, width, height):
    builder.title(title).description(description).datasource(SOURCE)
    return builder.span(width).height(height)


def _query(expression, legend, number=0):
    query = prometheus.Dataquery().expr(expression).legend_format(legend)
    return query.ref_id(chr(ord("A") + number)).datasource(SOURCE)


def tiles(title, description, unit, expression, legend, *, empty, bad_from=1, names=(), width=6):
    """A tile for each series. `names` gives the text and colour of the values 0, 1, ..."""
    steps = [model.Threshold(None, "green" if bad_from else "text")]
    steps += [model.Threshold(bad_from, "red")] if bad_from else []
    panel = (
        _panel(stat.Panel(), title, description, width, 6)
        .unit(unit)
        .no_value(empty)
        .with_target(_query(expression, legend).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .text_mode(choice.BigValueTextMode.VALUE_AND_NAME)
        .color_mode(choice.BigValueColorMode.VALUE)
        .graph_mode(choice.BigValueGraphMode.NONE)
        .orientation(choice.VizOrientation.HORIZONTAL)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )
    results = {str(n): model.ValueMappingResult(*name) for n, name in enumerate(names)}
    return panel.mappings([model.ValueMap(options=results)]) if names else panel


def lines(title, description, unit, *queries, width=8, stacked=False, signed=False):
    """A graph of (expression, legend) pairs."""
    queries = [
        (q, name if "{{pipeline}}" in name else "{{pipeline}} " + name) for q, name in queries
    ]
    legend = common.VizLegendOptions().show_legend(True).placement(choice.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(choice.TooltipDisplayMode.MULTI)
    panel = (
        _panel(timeseries.Panel(), title, description, width, 8)
        .unit(unit)
        .targets([_query(*query, number).range() for number, query in enumerate(queries)])
        .legend(legend.display_mode(choice.LegendDisplayMode.LIST))
        .tooltip(tooltip.sort(choice.SortOrder.DESCENDING))
    )
    if stacked:
        panel.stacking(common.StackingConfig().mode(choice.StackingMode.NORMAL)).fill_opacity(50)
    return panel if signed else panel.min(0)


def heat(title, description, unit, expression):
    """A histogram over time. `unit` is that of its buckets."""
    colors = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges")
    return (
        _panel(heatmap.Panel(), title, description, 12, 8)
        .with_target(_query(expression, "{{le}}").format(PromQueryFormat.HEATMAP).range())
        .unit(unit)
        .calculate(False)
        .y_axis(heatmap.YAxisConfig().unit(unit))
        .cell_values(heatmap.CellValues().unit("cps"))
        .color(colors.steps(64))
        .mode(choice.TooltipDisplayMode.SINGLE)
    )


def label_variable(name, series):
    """A choice among a label's values, with all of them chosen at first."""
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(True, "All", "$__all"))
    )
