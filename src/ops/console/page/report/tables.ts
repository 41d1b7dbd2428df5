/** The report's two tables: by tenant and route, and the keys behind its duplicates. */
import type { Report, ReportKey, ReportRow } from '../../../keys/report.js'
import { paramsOf } from '../kit/api.js'
import { type Child, h } from '../kit/dom.js'
import { timeOf } from '../kit/words.js'
import { COUNTS, type CountName, MAIN_FAULTS, rareCountsIn } from './counts.js'

export function callersTable({ rows, totals }: Pick<Report, 'rows' | 'totals'>, most: number): HTMLElement {
  const names: CountName[] = ['requests', ...MAIN_FAULTS, ...rareCountsIn(totals)]
  const hasServices = new Set(rows.map(({ service }) => service)).size > 1
  const headings = [
    heading('Tenant and route', 'subject'),
    ...names.map((name) => heading(COUNTS[name].title, 'count')),
  ]
  const lines = rows.slice(0, most).map((row) => {
    const counts = names.map((name) => countCell(row, name))
    return [subjectCell(row, row.isOthers, hasServices), ...counts, timeCell('Last fault', lastFaultOf(row))]
  })
  return tableOf('By tenant and route', [...headings, heading('Last fault', 'time')], lines)
}

export function keysTable(keys: readonly ReportKey[], most: number): HTMLElement {
  const hasServices = new Set(keys.map(({ service }) => service)).size > 1
  const lines = keys.slice(0, most).map((listed) => {
    const { key, finding, times, lastSeen } = listed
    // The store may have the tenant under a longer name, with its namespace or account, so the key is searched for.
    const link = h('a', { href: `#${paramsOf({ search: key })}` }, h('code', {}, key))
    const badge = h('span', { className: `badge ${finding}` }, COUNTS[finding].title.toLowerCase())
    return [
      h('td', { className: 'subject' }, link),
      subjectCell(listed, false, hasServices),
      h('td', {}, badge),
      labelled('Times', h('td', { className: 'count' }, times.toLocaleString())),
      timeCell('Last seen', lastSeen),
    ]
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

function tableOf(name: string, headings: HTMLElement[], lines: HTMLElement[][]): HTMLElement {
  const head = h('thead', {}, h('tr', {}, ...headings))
  const body = h('tbody', {}, ...lines.map((cells) => h('tr', {}, ...cells)))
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
