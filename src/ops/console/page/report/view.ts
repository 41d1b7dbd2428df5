/** The roll-out report: who is not ready for `enforce`, and which duplicates it would have stopped. */
import type { Report } from '../../../keys/report.js'
import { get, paramsOf } from '../kit/api.js'
import { button, type Child, emptyBox, h, redrawing, select } from '../kit/dom.js'
import { figureCard } from '../kit/figure.js'
import { refreshNow, type View } from '../kit/live.js'
import { countOf, timeOf } from '../kit/words.js'
import { COUNTS, MAIN_FAULTS, rareCountsIn } from './counts.js'
import { callersTable, keysTable } from './tables.js'

const PERIODS = { 1: 'Today', 7: 'Last 7 days', 30: 'Last 30 days' }
const PAGE_SIZE = 25

/** The report without its own time, which would make each one differ from the last. */
type Findings = Omit<Report, 'now'>

export function reportView(place: URLSearchParams): View {
  const days = Object.assign(select(PERIODS, place.get('days') ?? ''), { ariaLabel: 'Period' })
  if (days.value !== place.get('days')) days.value = '7'
  const tenant = h('input', {
    type: 'search',
    id: 'search',
    placeholder: 'Tenant',
    ariaLabel: 'Tenant',
    autocapitalize: 'off',
  })
  tenant.value = place.get('tenant') ?? ''
  const query = (): Record<string, string> => ({ days: days.value, tenant: tenant.value.trim() })
  const tools = h(
    'form',
    { className: 'tools bare' },
    h('div', { className: 'row' }, h('h1', { tabIndex: -1 }, 'Roll-out report'), tenant, days),
  )
  tools.onsubmit = (event) => event.preventDefault()
  tools.oninput = () => {
    history.replaceState(null, '', `#${paramsOf({ view: 'report', ...query() })}`)
    refreshNow()
  }

  const shown = { rows: PAGE_SIZE, keys: PAGE_SIZE }
  let findings: Findings | undefined
  const content = h('div', { className: 'stack' }, h('p', { className: 'soft' }, 'Loading…'))
  const draw = redrawing(content, (data: { findings: Findings | undefined; shown: typeof shown; tenant: string }) => {
    if (!data.findings) return [alone('Not known', 'The report cannot be shown until the server answers.')]
    return data.findings.rows.length === 0 ? [nothingCounted(data.tenant)] : pageOf(data.findings)
  })
  const redraw = (): void => draw({ findings, shown, tenant: tenant.value.trim() })

  function pageOf(found: Findings): Child[] {
    const folded = 'There were too many tenants or routes to list, so the smallest are summed as others.'
    return [
      figuresOf(found),
      summaryOf(found),
      !found.isWhole && h('p', { className: 'callout' }, folded),
      section('By tenant and route, worst first', callersTable(found, shown.rows), 'rows', found.rows.length),
      found.keys.length > 0 &&
        section('Keys that ran twice or were reused', keysTable(found.keys, shown.keys), 'keys', found.keys.length),
    ]
  }

  function section(title: string, table: HTMLElement, part: keyof typeof shown, count: number): HTMLElement {
    const more = button('Show more', '', () => {
      shown[part] *= 4
      redraw()
    })
    const status = h(
      'span',
      { className: 'soft' },
      `${shown[part].toLocaleString()} of ${count.toLocaleString()} shown`,
    )
    const foot = count > shown[part] && h('div', { className: 'row foot' }, status, more)
    return h('section', { className: 'card' }, h('div', { className: 'tools' }, h('h2', {}, title)), table, foot)
  }

  return {
    title: 'Roll-out report',
    nodes: [tools, content],
    async refresh(signal) {
      const { now: _now, ...found } = await get<Report>('report', query(), signal)
      if (signal.aborted) return
      findings = found
      redraw()
    },
    doubt() {
      if (findings && hasFaults(findings)) return
      findings = undefined
      redraw()
    },
  }
}

function hasFaults({ totals: { requests: _requests, ...faults } }: Findings): boolean {
  return Object.values(faults).some((count) => count > 0)
}

function figuresOf({ totals }: Findings): HTMLElement {
  const cards = MAIN_FAULTS.map((name) => {
    const value = h(
      'p',
      { className: name === 'ranTwice' && totals[name] > 0 ? 'alarm' : '' },
      totals[name].toLocaleString(),
    )
    return figureCard(COUNTS[name].title, value, h('small', {}, COUNTS[name].meaning))
  })
  return h('div', { className: 'figures' }, ...cards)
}

function summaryOf(findings: Findings): HTMLElement {
  const { totals, since } = findings
  const counted = `${countOf(totals.requests, 'request')} came in observe or optional mode since ${timeOf(since)}.`
  const rare = rareCountsIn(totals).map((name) =>
    h('small', {}, h('b', {}, `${COUNTS[name].title}: ${totals[name].toLocaleString()}. `), COUNTS[name].meaning),
  )
  return h('p', { className: 'soft' }, counted, !hasFaults(findings) && ' None had a fault.', ...rare)
}

function nothingCounted(tenant: string): HTMLElement {
  const advice = tenant
    ? 'Write the tenant’s whole name, or choose a longer period.'
    : 'Requests are counted on routes in observe or optional mode. None came in this period.'
  return alone('Nothing was counted', advice)
}

function alone(title: string, text: string): HTMLElement {
  return h('section', { className: 'card' }, emptyBox(title, text))
}
