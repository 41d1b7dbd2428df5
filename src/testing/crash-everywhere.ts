import { OnceError } from '../engine/once/errors.js'
import { checkFunction, checkOptionNames } from '../engine/options.js'
import { current } from '../model/claims.js'
import { graceEndOf, type KeyRecord, type State } from '../model/record.js'
import { Play, type Script } from './play.js'
import type { CrashPoint } from './points.js'
import { CrashError, type Start, TestApp, type TestAppOptions } from './test-app.js'

export interface CrashTest<App, Client = unknown> extends Script<App, Client>, TestAppOptions<Client> {
  readonly start: Start<App, Client>
  /** Your fakes push a name here each time that something really happens, such as `'charge'`. */
  readonly effects: readonly string[]
  /** Runs before each trial, to reset your fakes or your database. */
  beforeEach?(): unknown
}

/** What came of one crash, and of the retries after it. */
export interface CrashTrial {
  readonly point: CrashPoint
  /** `unknown` is safe, and waits for a person. */
  readonly state: State
  readonly effects: readonly string[]
  /** The effects that happened more often than in a run with no crash. */
  readonly repeated: readonly string[]
}

export class RepeatedEffectError extends Error {
  override readonly name = 'RepeatedEffectError'

  constructor(readonly trials: readonly CrashTrial[]) {
    const lines = trials.flatMap(({ point, repeated }) =>
      repeated.map((effect) => `  "${effect}" happened again after a crash ${point}`),
    )
    const advice = 'Put each effect inside a step, and check what its reconcile, repeatable and classifyError promise.'
    super(['An effect happened twice.', ...lines, advice].join('\n'))
  }
}

/** The first retry comes when the lease has lapsed, the next after the grace period, and the last should replay. */
const RETRIES = 3
const WORST_FIRST: readonly State[] = ['unknown', 'running', 'paused', 'waiting', 'released', 'cancelled', 'completed']

/**
 * Runs an operation once with no crash. Then, for each point that it came to, runs it afresh, crashes it there and
 * retries it. Rejects with a `RepeatedEffectError` if any effect happened twice.
 *
 * @example
 * await crashEverywhere({ start: createShop, call: (app) => app.request('/checkout', order), effects })
 */
export async function crashEverywhere<App, Client>(test: CrashTest<App, Client>): Promise<CrashTrial[]> {
  checkOptionNames('crashEverywhere', test, ['start', 'call', 'effects', 'whenWaiting', 'beforeEach', 'begin'])
  checkFunction('whenWaiting', test.whenWaiting)
  if (typeof test.call !== 'function' || !Array.isArray(test.effects)) {
    throw new TypeError('crashEverywhere needs start, call, and the array of effects that your fakes push to')
  }
  const usual = await trial(test, (app) => runWithoutCrash(test, app))
  if (usual.effects.length === 0) {
    throw new Error('The operation had no effect, so nothing can be checked: have your fakes push to effects')
  }

  const trials: CrashTrial[] = []
  const { reached } = usual.app
  for (const [index, point] of reached.entries()) {
    const nth = timesIn(reached.slice(0, index + 1), point)
    const { app, effects } = await trial(test, (fresh) => crashAndRetry(test, fresh, point, nth))
    const isRepeated = (name: string): boolean => timesIn(effects, name) > Math.max(1, timesIn(usual.effects, name))
    trials.push({ point, state: await stateOf(app), effects, repeated: [...new Set(effects)].filter(isRepeated) })
  }
  if (trials.some(({ repeated }) => repeated.length > 0)) throw new RepeatedEffectError(trials)
  return trials
}

async function trial<App, Client>(
  test: CrashTest<App, Client>,
  play: (app: TestApp<App, Client>) => Promise<void>,
): Promise<{ app: TestApp<App, Client>; effects: string[] }> {
  await test.beforeEach?.()
  const app = new TestApp(test.start, test.begin)
  const before = test.effects.length
  await play(app)
  return { app, effects: test.effects.slice(before) }
}

async function runWithoutCrash<App, Client>(test: CrashTest<App, Client>, app: TestApp<App, Client>): Promise<void> {
  const answer = await new Play(test, app, isWaitingOrCancelled).run()
  const state = await stateOf(app)
  if (state === 'completed' || state === 'cancelled') return
  const got = answer instanceof Response ? ` Its answer was ${answer.status}: ${await answer.text()}` : ''
  const problem =
    app.reached.length === 0 ? 'claimed no key in the store that start was given' : `left its key ${state}`
  throw new Error(`With no crash the call must complete or be cancelled, but it ${problem}.${got}`)
}

async function crashAndRetry<App, Client>(
  test: CrashTest<App, Client>,
  app: TestApp<App, Client>,
  point: CrashPoint,
  nth: number,
): Promise<void> {
  app.crashWhenReached(point, nth)
  // A call may well fail, as it does on a key that is held. Only the effects are judged.
  const play = new Play(test, app, () => true)
  const callAndSweep = (): Promise<unknown> => play.run().catch(unlessCrash)
  await callAndSweep()
  if (timesIn(app.reached, point) < nth) {
    throw new Error(`This run never came to the point "${point}", as the first did: reset your fakes in beforeEach`)
  }
  for (let retry = 0; retry < RETRIES; retry++) {
    await callAndSweep()
    await app.advance(Math.max(0, ...(await app.records()).map(timeToSettle)))
  }
}

/** A direct call rejects while its operation waits, and once it is cancelled. */
function isWaitingOrCancelled(error: unknown): boolean {
  return error instanceof OnceError && (error.waiting || error.code === 'IDEMPOTENCY_CANCELLED')
}

function unlessCrash(error: unknown): void {
  if (!(error instanceof CrashError)) throw error
}

/** After so long, no attempt on this key is still in its grace period. */
function timeToSettle({ state, attempt }: KeyRecord): number {
  return state === 'completed' || state === 'cancelled' || !attempt ? 0 : graceEndOf(attempt) - attempt.startedAt + 1
}

/** An operation may use several keys. One that needs a person speaks for them all, and then any that has not completed. */
async function stateOf<App, Client>(app: TestApp<App, Client>): Promise<State> {
  const { now } = await app.store.list({ limit: 1 })
  const states = (await app.records()).map((record) => current({ now, record })?.state ?? 'released')
  return states.sort((a, b) => WORST_FIRST.indexOf(a) - WORST_FIRST.indexOf(b))[0] ?? 'released'
}

function timesIn(list: readonly string[], item: string): number {
  return list.filter((other) => other === item).length
}
