import assert from 'node:assert/strict'
import { once } from 'node:events'
import type { Socket } from 'node:net'
import { setImmediate as nextTurn } from 'node:timers/promises'
import { type Answer, LIMITS, latch, type Received, type Trial } from './rig.js'

type Check = (trial: Trial) => Promise<void>

const chunksOf = (...texts: string[]): Buffer[] => texts.map((text) => Buffer.from(text))
const LARGE_CHUNKS = Array<Buffer>(40).fill(Buffer.alloc(30_000, 'x'))

function summary({ status, headers, body }: Received): object {
  return { status, body, replayed: headers['idempotent-replayed'] === 'true' }
}

async function assertHeld(trial: Trial): Promise<void> {
  const { status, headers } = await trial.send()
  assert.deepEqual(
    { retry: status, mark: headers['idempotency-status'], runs: trial.runs.length },
    { retry: 409, mark: 'unknown', runs: 1 },
  )
}

async function nextSocket({ server }: Trial): Promise<Socket> {
  const [socket] = await once(server, 'connection')
  return socket
}

/** Makes the handler wait, once it has started, until `resume` is opened. */
function pauseHandler(trial: Trial, answer: Answer): { started: Promise<void>; resume: () => void } {
  const [started, resumed] = [latch(), latch()]
  trial.handleWith(async () => {
    started.open()
    await resumed
    return answer
  })
  return { started, resume: resumed.open }
}

function afterHangUp(answer: Answer, body: string): Check {
  return async (trial) => {
    const { started, resume } = pauseHandler(trial, answer)
    const [connected, caller] = [nextSocket(trial), new AbortController()]
    trial.send(undefined, { signal: caller.signal }).catch(() => {})
    const [socket] = await Promise.all([connected, started])
    caller.abort()
    await new Promise((closed) => socket.on('close', closed))
    resume()
    await trial.saved
    assert.deepEqual(summary(await trial.send()), { status: 201, body, replayed: true })
  }
}

function replaced(answer: Answer): Check {
  return async (trial) => {
    trial.handleWith(() => ({ ...answer, headers: { location: '/pay/1' } }))
    trial.instead = { status: 503, headers: { 'content-type': 'text/plain' }, body: Buffer.from('instead') }
    const { status, headers, body } = await trial.send()
    assert.deepEqual(
      { status, body, location: headers.location, mark: headers['idempotency-status'] },
      { status: 503, body: 'instead', location: undefined, mark: undefined },
    )
  }
}

export const casesFor = (marksOtherAnswers: boolean, replaysLateAnswers: boolean): Record<string, Check> => ({
  async 'the handler gets its body and operation, and a retry gets its answer'(trial) {
    trial.handleWith(({ id }, { amount }) => ({ json: { id, amount }, headers: { location: '/pay/1' } }))
    const [first, retry] = [await trial.send(), await trial.send(' {"amount":1e2}')]
    const body = JSON.stringify({ id: trial.runs[0], amount: 100 })
    assert.deepEqual(summary(first), { status: 201, body, replayed: false })
    assert.deepEqual(summary(retry), { status: 201, body, replayed: true })
    for (const { headers } of [first, retry]) {
      assert.deepEqual(
        { location: headers.location, mark: headers['idempotency-status'] },
        { location: '/pay/1', mark: undefined },
      )
    }
  },

  async 'a request with another body, no key or too many bytes does not run'(trial) {
    trial.handleWith(() => ({ json: {} }))
    await trial.send()
    assert.deepEqual(
      {
        otherBody: (await trial.send('{"amount":101}')).status,
        noKey: (await trial.send(undefined, { withKey: false })).status,
        tooLarge: (await trial.send(JSON.stringify({ pad: 'x'.repeat(LIMITS.requestBytes) }))).status,
        runs: trial.runs.length,
      },
      { otherBody: 422, noKey: 400, tooLarge: 413, runs: 1 },
    )
  },

  async 'a retry is the same request though the handler changed the body'(trial) {
    trial.handleWith((_operation, json) => ({ json: Object.assign(json, { amount: 1 }) }))
    await trial.send()
    assert.deepEqual(summary(await trial.send()), { status: 201, body: '{"amount":1}', replayed: true })
  },

  async 'no byte leaves before the outcome is saved'(trial) {
    trial.handleWith(() => ({ chunks: chunksOf('a', 'b') }))
    const connected = nextSocket(trial)
    let written: number | undefined
    trial.beforeSave = async () => {
      await nextTurn()
      written = (await connected).bytesWritten
    }
    const { body } = await trial.send()
    assert.deepEqual({ body, written }, { body: 'ab', written: 0 })
  },

  'JSON is stored after the caller has hung up': afterHangUp({ json: { id: 1 } }, '{"id":1}'),
  'a stream is stored after the caller has hung up': afterHangUp({ chunks: chunksOf('one ', 'two') }, 'one two'),

  async "the handler's own 429 frees the key"(trial) {
    trial.handleWith(() => ({ status: 429, json: {} }))
    const [first, retry] = [await trial.send(), await trial.send()]
    assert.deepEqual(
      { first: first.status, retry: retry.status, runs: trial.runs.length },
      { first: 429, retry: 429, runs: 2 },
    )
  },

  async 'a 500 holds the key'(trial) {
    trial.handleWith(() => ({ status: 500, json: {} }))
    assert.equal((await trial.send()).status, 500)
    await assertHeld(trial)
  },

  async 'a 500 frees the key when the handler says that nothing ran'(trial) {
    trial.handleWith((operation) => {
      operation.setOutcome('not-executed')
      return { status: 500, json: {} }
    })
    await trial.send()
    assert.deepEqual({ retry: (await trial.send()).status, runs: trial.runs.length }, { retry: 500, runs: 2 })
  },

  async "a throw holds the key, though it carries a provider's 429"(trial) {
    trial.handleWith(() => Promise.reject(Object.assign(new Error('rate limited'), { status: 429, statusCode: 429 })))
    await trial.send()
    await assertHeld(trial)
  },

  async 'a stream that breaks holds the key'(trial) {
    async function* breaking(): AsyncIterable<Buffer> {
      yield Buffer.from('half')
      await nextTurn()
      throw new Error('broken')
    }
    trial.handleWith(() => ({ chunks: breaking() }))
    const { status = 500 } = await trial.send().catch(() => ({ status: undefined }))
    assert.equal(status, 500)
    await assertHeld(trial)
  },

  async "another's answer goes out at once and decides nothing, and the handler's late one completes the key"(trial) {
    const { started, resume } = pauseHandler(trial, { json: { id: 1 }, headers: { location: '/pay/1' } })
    trial.interruptAt(started)
    const first = await trial.send()
    trial.interruptAt(undefined)
    assert.deepEqual(
      { first: first.status, mark: first.headers['idempotency-status'], meanwhile: (await trial.send()).status },
      { first: 429, mark: marksOtherAnswers ? 'unknown' : undefined, meanwhile: 409 },
    )
    resume()
    await trial.saved
    const retry = await trial.send()
    if (!replaysLateAnswers) {
      assert.match(retry.body, /was processed, but its response is not stored/)
      return assert.deepEqual({ retry: retry.status, runs: trial.runs.length }, { retry: 409, runs: 1 })
    }
    assert.deepEqual(summary(retry), { status: 201, body: '{"id":1}', replayed: true })
    assert.deepEqual(
      { location: retry.headers.location, retryAfter: retry.headers['retry-after'], runs: trial.runs.length },
      { location: '/pay/1', retryAfter: undefined, runs: 1 },
    )
  },

  "the flow's answer is sent in place of the handler's": replaced({ json: { id: 1 } }),
  "the flow's answer is sent in place of a stream over the limit": replaced({ chunks: LARGE_CHUNKS }),

  async 'a response over the limit reaches its first caller whole, and does not run again'(trial) {
    trial.handleWith(() => ({ chunks: LARGE_CHUNKS }))
    const [first, retry] = [await trial.send(), await trial.send()]
    assert.deepEqual(
      { bytes: first.body.length, retry: retry.status, runs: trial.runs.length },
      { bytes: 1_200_000, retry: 409, runs: 1 },
    )
  },
})
