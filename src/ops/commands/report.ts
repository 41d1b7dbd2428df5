import type { Command } from 'commander'
import { COUNT_NAMES, type CountName, DAYS_KEPT } from '../../http/report/sheet.js'
import { openStore } from '../../stores/open.js'
import { createKeys } from '../keys/keys.js'
import type { Report, ReportRow } from '../keys/report.js'
import { storeOption, wholeNumber } from './options.js'
import { printableJson, table } from './terminal.js'

interface Flags {
  readonly store: string
  readonly json?: true
  readonly days: string
  readonly tenant?: string
}

const HEADINGS: Record<CountName, string> = {
  requests: 'REQUESTS',
  noKey: 'NO KEY',
  badKey: 'BAD KEY',
  reusedKey: 'REUSED KEY',
  ranTwice: 'RAN TWICE',
  noTenant: 'NO TENANT',
  tooLarge: 'TOO LARGE',
  unrecorded: 'UNRECORDED',
  refused: 'REFUSED',
}

/** The other columns appear only when they count something. */
const ALWAYS_SHOWN: readonly CountName[] = ['requests', 'noKey', 'badKey', 'reusedKey', 'ranTwice']

/** A failure ends the command with its own message. */
const logger = { info() {}, warn() {}, error() {} }

export function addReport(program: Command): void {
  program
    .command('report')
    .description('show who sends no key, a bad one or a reused one, and which duplicates ran twice')
    .addOption(storeOption())
    .option('--days <n>', `whole days in UTC, today included; at most ${DAYS_KEPT}`, '7')
    .option('--tenant <name>', 'only this tenant')
    .option('--json', 'print JSON')
    .action(async ({ store: url, json, days, tenant }: Flags) => {
      const filter = { days: wholeNumber('--days', days, 1, DAYS_KEPT), tenant }
      const store = await openStore(url, { create: false, logger, isCommand: true })
      const report = await createKeys({ store, logger })
        .report(filter)
        .finally(() => store.close())
      console.log(json ? printableJson(report, 2) : textOf(report))
    })
}

function textOf({ since, now, isWhole, totals, rows, keys }: Report): string {
  if (rows.length === 0) return `Nothing was counted from ${since} to ${now}.`
  const names = COUNT_NAMES.filter((name) => ALWAYS_SHOWN.includes(name) || totals[name] > 0)
  const hasServices = new Set(rows.map(({ service }) => service)).size > 1
  const subject = (service: string, tenant: string | null, route: string): string[] => [
    ...(hasServices ? [service] : []),
    tenant ?? '(none)',
    route,
  ]
  const heading = subject('SERVICE', 'TENANT', 'ROUTE')
  const parts = [
    `From ${since} to ${now}`,
    table([
      [...heading, ...names.map((name) => HEADINGS[name]), 'LAST FAULT'],
      ...rows.map((row) => [
        ...subject(row.service, row.tenant, row.isOthers ? '(others)' : row.route),
        ...names.map((name) => `${row[name]}`),
        lastFaultOf(row),
      ]),
      [...subject('', 'Total', ''), ...names.map((name) => `${totals[name]}`)],
    ]),
  ]
  if (!isWhole) parts.push('There were too many tenants or routes to list. The smallest are summed as (others).')
  if (keys.length > 0) {
    const lines = keys.map(({ service, tenant, route, key, finding, times, lastSeen }) => [
      ...subject(service, tenant, route),
      key,
      HEADINGS[finding].toLowerCase(),
      `${times}`,
      lastSeen,
    ])
    parts.push(table([[...heading, 'KEY', 'FAULT', 'TIMES', 'LAST SEEN'], ...lines]))
  }
  return parts.join('\n\n')
}

function lastFaultOf({ lastSeen: { requests: _requests, ...faults } }: ReportRow): string {
  return Object.values(faults).sort().at(-1) ?? '-'
}
