import type { WorkRequest } from '../claiming/request.js'
import type { Engine } from '../engine.js'
import type { LabelsInput } from '../options.js'
import { checkOptionNames, type Duration, toLimit, toMilliseconds } from '../options.js'
import type { Attempt } from '../running/attempt.js'
import { INPUT, MOST_STEP_BYTES } from '../storage/payloads.js'
import type { PlainOperation } from '../work/operation.js'
import { resolvePolicy, type WorkPolicy } from '../work/policy.js'
import { decodeValue, encodeValue, type Stored } from '../work/values.js'
import type { Calls } from './calls.js'

export interface DefineOptions extends Pick<WorkPolicy, 'retention' | 'timeout' | 'grace' | 'ignore'> {
  /** After so many runs in a row that finish no step, the key is held for a person. Default 20. */
  readonly maxAttempts?: number | undefined
  /** The first pause before a run in the background. It doubles. Default 1 s. */
  readonly backoff?: Duration | undefined
  /** Default 10 min. */
  readonly maxBackoff?: Duration | undefined
  /** How many of one tenant's keys a process runs at once in the background. Default 8. */
  readonly concurrency?: number | undefined
}

export interface DefinedCallOptions {
  readonly tenant?: string | undefined
  readonly labels?: LabelsInput | undefined
  /** Whether a duplicate waits for the running attempt. Default true. */
  readonly wait?: boolean | undefined
}

/** The handler gets its input from the store, so the input's type must be one that comes back as it is. */
export interface DefinedOperation<Input, Value> {
  /** Runs or resumes the operation, and gives its value. If this run stops short, a later one finishes it. */
  (key: string, input: Input & Stored<Input>, options?: DefinedCallOptions): Promise<Stored<Value>>
  /** Resolves once the input is durable, and lets the operation run on by itself. It does nothing if the key is taken. */
  start(key: string, input: Input & Stored<Input>, options?: Omit<DefinedCallOptions, 'wait'>): Promise<void>
}

export type Definition<Client, Input, Value> = (
  input: Input,
  operation: PlainOperation<Client>,
) => Value | Promise<Value>

const OPTION_NAMES = ['retention', 'timeout', 'grace', 'ignore', 'maxAttempts', 'backoff', 'maxBackoff', 'concurrency']

export function define<Client, Input, Value>(
  { engine, calls, shared }: { engine: Engine<Client>; calls: Calls<Client>; shared: WorkPolicy & DefinedCallOptions },
  name: string,
  handler: Definition<Client, Input, Value>,
  options: DefineOptions,
): DefinedOperation<Input, Value> {
  if (typeof handler !== 'function') throw new TypeError('once.define(name, handler): handler is not a function')
  checkOptionNames('once.define', options, OPTION_NAMES)
  const policy = resolvePolicy(shared, { ...options, resumable: true }, engine.hasTransactions)
  const retries = {
    maxAttempts: atLeastOne('maxAttempts', Math.min(options.maxAttempts ?? 20, Number.MAX_SAFE_INTEGER)),
    backoffMs: toMilliseconds('backoff', options.backoff ?? '1s'),
    maxBackoffMs: toMilliseconds('maxBackoff', options.maxBackoff ?? '10m'),
  }

  const run = (attempt: Attempt<Client>): Promise<Stored<Value>> =>
    calls.run(attempt, policy, async (operation) => {
      const { claimed } = attempt
      const input = await engine.payloads.loadWhole(claimed, INPUT, claimed.input as Uint8Array)
      return handler(decodeValue(input), operation)
    })
  const concurrency = atLeastOne('concurrency', options.concurrency ?? 8)
  const resumer = engine.resumeInBackground(
    { name, retries },
    policy.terms,
    concurrency,
    (record) => calls.aliasesOf(record),
    run,
  )

  function requestFor(key: string, input: unknown, call: DefinedCallOptions, wait: boolean): WorkRequest {
    checkOptionNames(`a call of ${name}`, call, ['tenant', 'labels', 'wait'])
    const tenant = 'tenant' in call ? call.tenant : shared.tenant
    const request = calls.requestFor({ tenant, key, input, definition: name, labels: call.labels, wait, policy })
    const payload = encodeValue(input)
    if (payload.length > MOST_STEP_BYTES) {
      throw new RangeError(
        `The input of ${name} is larger than ${MOST_STEP_BYTES} bytes: pass an id, and load the rest`,
      )
    }
    return { ...request, defined: { name, retries, input: payload } }
  }

  async function call(key: string, input: unknown, given: DefinedCallOptions = {}): Promise<Stored<Value>> {
    const request = requestFor(key, input, given, given.wait ?? shared.wait ?? true)
    const decision = await engine.decide(request)
    return decision.kind === 'run' ? run(decision.attempt) : calls.answer(request, decision)
  }

  async function start(key: string, input: unknown, given: DefinedCallOptions = {}): Promise<void> {
    const request = requestFor(key, input, given, false)
    const decision = await engine.decide({ ...request, mayContinue: false })
    if (decision.kind === 'run') return resumer.take(decision.attempt)
    const isStarted = decision.record && decision.kind !== 'different-request' && decision.kind !== 'other-service'
    if (!isStarted) await calls.answer(request, decision)
  }

  return Object.assign(call, { start })
}

function atLeastOne(setting: string, value: number): number {
  if (value < 1) throw new RangeError(`${setting} is ${value}: write a whole number from 1`)
  return toLimit(setting, value)
}
