/** Generates the cases, and plays each against a server: one scripted request, and then honest retries. */
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { request } from 'node:http'
import { connect } from 'node:http2'
import { text } from 'node:stream/consumers'
import fc from 'fast-check'
import createError from 'http-errors'
import { latch } from '../../support/http.js'

const BODY = 'amount=5000'
const STATUSES = [200, 202, 400, 401, 402, 403, 409, 422, 425, 500, 503, 504]
const RELEASING = [401, 403, 425, 429]

/**
 * Who gives the first answer:
 * - `handler`; or `gate`, middleware inside the guard that does not pass the request on;
 * - `outer` or `inner` middleware, which does not wait for the handler;
 * - the `error-handler`, for a provider's error that the handler threw;
 * - a later hook, which throws or changes the status once the handler has answered;
 * - `nobody`, because the request is cut two bytes short.
 */
const MOMENTS = {
  handler: ['before', 'after'],
  gate: ['before'],
  outer: ['before', 'after'],
  inner: ['before', 'after'],
  'error-handler': ['before', 'after'],
  'hook-throws': ['after'],
  'hook-changes': ['after'],
}

/** Every combination, each with 429, the status that frees a key, and with two more that the seed picks. */
export function generate(seed) {
  const cells = Object.entries(MOMENTS).flatMap(([who, moments]) =>
    moments.flatMap((when) => ['present', 'gone'].map((caller) => ({ who, when, caller }))),
  )
  const picks = fc.sample(fc.shuffledSubarray(STATUSES, { minLength: 2, maxLength: 2 }), {
    seed,
    numRuns: cells.length,
  })
  const answered = cells.flatMap((cell, index) => [429, ...picks[index]].map((status) => ({ ...cell, status })))
  const cut = [true, false].map((hasLength) => ({ who: 'nobody', caller: 'gone', hasLength }))
  return [...answered.filter(makesSense), ...cut]
}

function makesSense({ who, when, status }) {
  // A handler that pays and then says that nothing ran is believed.
  if (who === 'handler' && when === 'after') return !RELEASING.includes(status)
  return status >= 400 || !['error-handler', 'hook-throws'].includes(who)
}

const scripts = new Map()

/** What the parts of an app must do for this request. A retry finds a script with no fault in it. */
export const scriptOf = (headers) => scripts.get(headers['x-script'] ?? headers.get?.('x-script'))

/** Tells each script when its request has arrived, and when its connection or stream has closed. */
export function watch(server) {
  return server.prependListener('request', (req, res) => {
    const script = scriptOf(req.headers)
    script?.arrived.open()
    res.on('close', () => script?.closed.open())
  })
}

function newScript(parts) {
  const script = { id: randomUUID(), arrived: latch(), closed: latch(), ...parts }
  scripts.set(script.id, script)
  return script
}

/** Unless the server is watched, nothing tells when it has seen a hang-up. A request that it refuses is a stand-in. */
export async function play(scenario, url, protocol, { isServerWatched = true } = {}) {
  const { who, when, status, caller } = scenario
  const key = randomUUID()
  const effects = []
  const [paused, resumed, interrupted] = [latch(), latch(), latch()]
  const pause = () => paused.open() ?? resumed

  // `header` sets a header of the handler's own, before anybody else answers.
  async function pay(body, header) {
    header('x-made-by', 'handler')
    effects.push(body)
    return 201
  }
  async function work(body, header) {
    header('x-made-by', 'handler')
    if (when === 'after') effects.push(body)
    await pause()
    if (who === 'handler') return status
    if (who === 'error-handler')
      throw createError(Object.assign(new Error('Request failed'), { status, isAxiosError: true }))
    if (when === 'before') effects.push(body)
    return 201
  }
  const honest = newScript({ work: pay })
  const script = newScript({
    work: who === 'nobody' ? pay : work,
    gate: who === 'gate' ? () => pause().then(() => status) : undefined,
    outer: who === 'outer' ? interrupted.then(() => status) : undefined,
    inner: who === 'inner' ? interrupted.then(() => status) : undefined,
    hook: who.startsWith('hook') ? { status, throws: who === 'hook-throws' } : undefined,
  })
  const open = (as, hasLength = true) =>
    CLIENTS[protocol](url, {
      'idempotency-key': key,
      'x-script': as.id,
      'content-type': 'text/plain',
      ...(hasLength && { 'content-length': BODY.length }),
    })
  const retry = () => open(honest).end(BODY)

  const serverHasSeen = (moment) =>
    isServerWatched ? moment : CLIENTS[protocol](url, { 'idempotency-key': '' }).end('')
  const exchange = open(script, scenario.hasLength)
  const seen = { effects }
  if (who === 'nobody') {
    await exchange.write(BODY.slice(0, -2))
    await serverHasSeen(script.arrived)
    exchange.reset()
    await serverHasSeen(script.closed)
  } else {
    const answer = exchange.end(BODY)
    await paused
    if (caller === 'gone') {
      exchange.reset()
      await serverHasSeen(script.closed)
    }
    if (who === 'outer' || who === 'inner') {
      interrupted.open()
      if (caller === 'present') seen.first = await answer
      seen.meanwhile = await retry()
    }
    resumed.open()
    if (caller === 'present') seen.first = await answer
  }

  // A key that stays in flight is left for the auditor to find.
  let settled = await retry()
  for (let tries = 0; tries < 200 && settled.body.includes('IN_FLIGHT'); tries++) settled = await retry()
  return { ...seen, retries: [settled, await retry()] }
}

function exchangeOver(stream, answer, reset) {
  stream.on('error', () => {})
  answer.catch(() => {})
  return {
    write: (part) => new Promise((sent) => stream.write(part, sent)),
    end: (body) => stream.end(body) && answer,
    reset,
  }
}

const CLIENTS = {
  'HTTP/1.1'(url, headers) {
    const sent = request(`${url}/pay`, { method: 'POST', agent: false, headers })
    const answer = once(sent, 'response').then(async ([response]) => ({
      status: response.statusCode,
      headers: response.headers,
      body: await text(response),
    }))
    return exchangeOver(sent, answer, () => sent.destroy())
  },
  'HTTP/2'(url, headers) {
    const session = connect(url).on('error', () => {})
    const stream = session.request({ ':method': 'POST', ':path': '/pay', ...headers })
    stream.on('close', () => session.close())
    const answer = once(stream, 'response').then(async ([received]) => ({
      status: received[':status'],
      headers: received,
      body: await text(stream),
    }))
    // `close` would first end the body in good order.
    return exchangeOver(stream, answer, () => stream.destroy(new Error('reset')))
  },
}
