/** The metrics that are read from the store at each scrape. */
import { Gauge, type Registry } from 'prom-client'
import type { Keys } from '../keys/keys.js'
import type { StepLabels } from './step-labels.js'
import { type StoreHealth, storeHealth } from './store-health.js'
import { type Counts, countKeys, RESUMERS } from './summary.js'

/** Every `cluster` worker reads the same store and has the same upstream, so prom-client must not add their gauges up. */
export const SAME_IN_EVERY_WORKER = { aggregator: 'max' } as const

export function addGauges(registry: Registry, keys: Keys, stepLabels: StepLabels): void {
  const registers = [registry]
  // One count serves the gauges of one scrape. If the store is down there is no summary, and the counters still get out.
  let counting: Promise<Counts | undefined> | undefined

  function gauge(name: string, help: string, labelNames: string[], fill: Fill): void {
    new Gauge({
      name: `unavez_${name}`,
      help,
      labelNames,
      registers,
      ...SAME_IN_EVERY_WORKER,
      async collect() {
        counting ??= countKeys(keys, stepLabels)
          .catch(() => undefined)
          .finally(() => (counting = undefined))
        const summary = await counting
        this.reset()
        fill(this, summary)
      },
    })
  }

  gauge('unknown_keys', 'Keys held as unknown, in the whole store', [], (metric, summary) =>
    metric.set(summary?.unknown ?? Number.NaN),
  )
  gauge('oldest_unknown_key_age_seconds', 'Time since the claim of the oldest unknown key', [], (metric, summary) =>
    metric.set(seconds(summary?.oldestMs)),
  )
  gauge('paused_keys', 'Paused keys, by what resumes them', ['resumed_by'], (metric, summary) => {
    for (const by of RESUMERS) metric.set({ resumed_by: by }, summary?.paused[by].count ?? Number.NaN)
  })
  gauge(
    'oldest_paused_key_age_seconds',
    'Time since the claim of the oldest paused key',
    ['resumed_by'],
    (metric, summary) => {
      for (const by of RESUMERS) metric.set({ resumed_by: by }, seconds(summary?.paused[by].oldestMs))
    },
  )
  gauge('resume_delay_seconds', 'The longest that a defined operation has been due', [], (metric, summary) =>
    metric.set(seconds(summary?.overdueMs)),
  )
  gauge('held_keys', 'Unknown and paused keys, by cause', ['state', 'cause'], (metric, summary) => {
    for (const { state, cause, count } of summary?.causes ?? []) metric.set({ state, cause }, count)
  })
  gauge('steps_in_doubt', 'Keys that have this step in doubt', ['route', 'step'], (metric, summary) => {
    for (const { route, step, count } of summary?.stepsInDoubt ?? []) metric.set({ route, step }, count)
  })

  let probing: Promise<StoreHealth> | undefined

  function healthGauge(name: string, help: string, holds: (health: StoreHealth) => boolean): void {
    new Gauge({
      name: `unavez_${name}`,
      help,
      registers,
      ...SAME_IN_EVERY_WORKER,
      async collect() {
        probing ??= storeHealth(keys).finally(() => (probing = undefined))
        const health = await probing
        this.set(health === 'store-unavailable' ? Number.NaN : Number(holds(health)))
      },
    })
  }

  healthGauge(
    'store_stopped',
    '1 while the store serves nothing because it lost writes or its clock leapt',
    (health) => health !== 'ready' && health !== 'store-paused',
  )
  healthGauge('store_paused', '1 while the store is paused on purpose', (health) => health === 'store-paused')
}

type Fill = (metric: Gauge, summary: Counts | undefined) => void

function seconds(ms: number | undefined): number {
  return (ms ?? Number.NaN) / 1000
}
