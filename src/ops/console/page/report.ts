/** The roll-out report: who is not ready for `enforce`, and which duplicates it would have stopped. */

import type { Report, ReportCounts, ReportKey, ReportRow } from '../../keys/report.js'
import { get, paramsOf } from './kit/api.js'
import { button, type Child, emptyBox, figureCard, h, redrawing, select } from './kit/dom.js'
import { refreshNow, type View } from './kit/live.js'
import { markIn, named, positionAt, returnTo, savePosition } from './kit/position.js'
import { countOf, timeOf } from './kit/words.js'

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
    maxLength: 255,
    autocapitalize: 'off',
  })
  tenant.value = place.get('tenant') ?? ''
  const query = (): Record<string, string> => ({ days: days.value, tenant: tenant.value.trim() })
  const hash = (): string => `#${paramsOf({ view: 'report', ...query() })}`
  const tools = h(
    'form',
    { className: 'tools bare' },
    h('div', { className: 'row' }, h('h1', { tabIndex: -1 }, 'Roll-out report'), tenant, days),
  )
  tools.onsubmit = (event) => event.preventDefault()
  tools.oninput = () => {
    history.replaceState(null, '', hash())
    refreshNow()
  }

  let positionToFind = positionAt('report', hash())
  const [rows = PAGE_SIZE, keys = PAGE_SIZE] = positionToFind?.wanted ?? []
  const shown = { rows, keys }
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
      const mark = markIn(content)
      shown[part] *= 4
      redraw()
      // The first of the new rows has taken the button's place.
      returnTo(content, mark && { ...mark, name: '' })
    })
    const status = h(
      'span',
      { className: 'soft' },
      `${shown[part].toLocaleString()} of ${count.toLocaleString()} shown`,
    )
    const foot = count > shown[part] && named(part, h('div', { className: 'row foot' }, status, more))
    return h('section', { className: 'card' }, h('div', { className: 'tools' }, h('h2', {}, title)), table, foot)
  }

  return {
    title: 'Roll-out report',
    nodes: [tools, content],
    async refresh(signal) {
      const { now: _now, ...found } = await get<Report>('report', query(), signal)
      if (signal.aborted) return
      findings = found
      const mark = positionToFind?.mark ?? markIn(content)
      positionToFind = undefined
      redraw()
      returnTo(content, mark)
    },
    leave() {
      if (positionToFind) return
      savePosition('report', { hash: hash(), wanted: [shown.rows, shown.keys], mark: markIn(content) })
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

export type CountName = keyof ReportCounts

const COUNTS: Record<CountName, { readonly title: string; readonly meaning: string }> = {
  requests: { title: 'Requests', meaning: 'All that came in observe or optional mode.' },
  ranTwice: { title: 'Ran twice', meaning: 'Duplicates that enforce would have stopped.' },
  noKey: { title: 'No key', meaning: 'Requests that came without one.' },
  badKey: { title: 'Bad key', meaning: 'The key was not well formed.' },
  reusedKey: { title: 'Reused key', meaning: 'The key had come with another request.' },
  noTenant: { title: 'No tenant', meaning: 'The request named no tenant.' },
  tooLarge: { title: 'Too large', meaning: 'The body was too large or too deep to compare.' },
  unrecorded: { title: 'Unrecorded', meaning: 'It ran, but its key could not be stored.' },
  refused: { title: 'Refused', meaning: 'Of these faults, those that were not let through.' },
}

const MAIN_FAULTS: readonly CountName[] = ['ranTwice', 'noKey', 'badKey', 'reusedKey']

/** The rare counts are shown only when they count something. */
function rareCountsIn(totals: ReportCounts): CountName[] {
  const names = Object.keys(COUNTS) as CountName[]
  return names.filter((name) => name !== 'requests' && !MAIN_FAULTS.includes(name) && totals[name] > 0)
}

function callersTable({ rows, totals }: Pick<Report, 'rows' | 'totals'>, most: number): HTMLElement {
  const names: CountName[] = ['requests', ...MAIN_FAULTS, ...rareCountsIn(totals)]
  const hasServices = new Set(rows.map(({ service }) => service)).size > 1
  const headings = [
    heading('Tenant and route', 'subject'),
    ...names.map((name) => heading(COUNTS[name].title, 'count')),
  ]
  const lines = rows.slice(0, most).map((row) => {
    const counts = names.map((name) => countCell(row, name))
    const cells = [subjectCell(row, row.isOthers, hasServices), ...counts, timeCell('Last fault', lastFaultOf(row))]
    return rowOf([row.service, row.tenant, row.route], cells)
  })
  return tableOf('By tenant and route', [...headings, heading('Last fault', 'time')], lines)
}

function keysTable(keys: readonly ReportKey[], most: number): HTMLElement {
  const hasServices = new Set(keys.map(({ service }) => service)).size > 1
  const lines = keys.slice(0, most).map((listed) => {
    const { key, finding, times, lastSeen } = listed
    const link = h('a', { href: hashOf(listed) }, h('code', {}, key))
    const badge = h('span', { className: `badge ${finding}` }, COUNTS[finding].title.toLowerCase())
    const cells = [
      h('td', { className: 'subject' }, link),
      subjectCell(listed, false, hasServices),
      h('td', {}, badge),
      labelled('Times', h('td', { className: 'count' }, times.toLocaleString())),
      timeCell('Last seen', lastSeen),
    ]
    return rowOf([listed.service, listed.tenant, listed.route, finding, hashOf(listed)], cells)
  })
  const headings = [
    heading('Key', 'subject'),
    heading('Tenant and route', 'subject'),
    heading('Fault', ''),
    heading('Times', 'count'),
    heading('Last seen', 'time'),
  ]
  return tableOf('Keys that ran twice or were reused', headings, lines)
}

/** The page of the very request that ran twice, or the list of all that came with a reused key. */
function hashOf({ key, finding, storedAs }: ReportKey): string {
  if (storedAs && finding === 'ranTwice') return `#${paramsOf({ ...storedAs })}`
  return `#${paramsOf({ state: 'all', search: key, tenant: storedAs?.tenant })}`
}

function rowOf(subject: readonly (string | null)[], cells: HTMLElement[]): HTMLElement {
  return named(JSON.stringify(subject), h('tr', {}, ...cells))
}

function tableOf(name: string, headings: HTMLElement[], lines: HTMLElement[]): HTMLElement {
  const head = h('thead', {}, h('tr', {}, ...headings))
  const body = h('tbody', {}, ...lines)
  return h('div', { className: 'report' }, h('table', { ariaLabel: name }, head, body))
}

function heading(text: string, className: string): HTMLElement {
  return h('th', { scope: 'col', className }, text)
}

function subjectCell(
  { service, tenant, route }: ReportRow | ReportKey,
  isOthers: boolean,
  hasServices: boolean,
): HTMLElement {
  let who: Child = h('bdi', {}, tenant)
  if (tenant === null) who = h('i', {}, 'No tenant')
  else if (isOthers && tenant === '*') who = h('i', {}, 'Other tenants')
  const where = isOthers ? h('i', {}, 'Other routes') : h('bdi', {}, route)
  return h('td', { className: 'subject' }, who, h('small', {}, hasServices && `${service} · `, where))
}

function countCell(row: ReportRow, name: CountName): HTMLElement {
  const className = `count ${row[name] === 0 ? 'zero' : name}`
  return labelled(COUNTS[name].title, h('td', { className }, row[name].toLocaleString()))
}

function timeCell(label: string, iso: string | undefined): HTMLElement {
  if (!iso) return h('td', { className: 'time zero' }, 'None')
  const short = new Date(iso).toLocaleString(undefined, {
    month: 'short',
    day: 'numeric',
    hour: 'numeric',
    minute: '2-digit',
  })
  return labelled(label, h('td', { className: 'time', title: timeOf(iso) }, short))
}

/** A phone shows no headings, so each cell carries its own. */
function labelled(label: string, cell: HTMLElement): HTMLElement {
  cell.dataset.label = label
  return cell
}

function lastFaultOf({ lastSeen: { requests: _requests, ...faults } }: ReportRow): string | undefined {
  return Object.values(faults).sort().at(-1)
}
