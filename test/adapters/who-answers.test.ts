/** Generated combinations of who answers, how and when, on each real adapter and the gateway. SEED picks others. */
import { execFile } from 'node:child_process'
import { createServer } from 'node:http'
import { createRequire } from 'node:module'
import { promisify } from 'node:util'
import express from 'express'
import { expect, onTestFinished, test } from 'vitest'
import { createGuard, openMemory } from '../../src/index.js'
import { listenOn, silent, startGateway } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { apps, expressApp } from './who-answers/apps.js'
import { audit } from './who-answers/auditor.js'
import { generate, play, watch } from './who-answers/play.js'
import { faultsOfRoutes, routeApps } from './who-answers/routes.js'

const scenarios = generate(Number(process.env.SEED ?? 1))
/** One of each kind of adapter. */
const QUICK = ['Express 5', 'Fastify', 'fetch', 'a whole app on Koa']

function listen(server) {
  onTestFinished(() => void server.close().closeAllConnections?.())
  return listenOn(server)
}

async function faultsIn(chosen, perform, promises) {
  const faults = []
  for (const scenario of chosen) {
    const found = audit(scenario, await perform(scenario), promises)
    faults.push(...found.map((fault) => `${fault}: ${JSON.stringify(scenario)}`))
  }
  return faults
}

for (const [
  name,
  { create, protocols = ['HTTP/1.1'], lacks = [], marksOtherAnswers = true, isWhole, losesLate },
] of Object.entries(apps)) {
  test.each(protocols)(`${name}, over %s`, quickOn(QUICK, name), async (protocol) => {
    const guard = createGuard({ store: openMemory(), logger: silent })
    const url = await listen(watch(await create(guard, protocol === 'HTTP/2')))
    const chosen = scenarios.filter(({ who }) => !lacks.includes(who))
    const promises = { seesWhoAnswers: true, marksOtherAnswers, isGateOutside: isWhole, losesLate }
    expect(await faultsIn(chosen, (scenario) => play(scenario, url, protocol), promises)).toEqual([])
  })
}

for (const [name, app] of Object.entries(routeApps(createRequire(import.meta.url)))) {
  test(`each shape of route in a whole app on ${name} is guarded or refused`, async () => {
    expect(await faultsOfRoutes(app)).toEqual([])
  })
}

// Each patches its whole process, so it gets one of its own.
for (const [name, ...frameworks] of [
  ['express-async-errors', 'Express 4'],
  ['OpenTelemetry', 'Express 4', 'Express 5', 'Koa', 'Fastify', 'Nest on Express'],
  ["OpenTelemetry's former package for Fastify", 'Fastify'],
  ['Sentry', 'Express 4', 'Express 5', 'Koa', 'Fastify', 'Hono 4'],
]) {
  test(`whole apps behave the same under ${name}`, quickOn(['express-async-errors'], name), async () => {
    const program = `${import.meta.dirname}/who-answers/instrumented.ts`
    const { stdout } = await promisify(execFile)(process.execPath, ['--import', 'tsx', program, name, ...frameworks])
    expect(JSON.parse(stdout)).toEqual(
      Object.fromEntries(frameworks.map((one) => [one, { isInstrumented: true, faults: [] }])),
    )
  })
}

/**
 * The gateway cannot see inside its upstream, so every answer from there is the work's word, and none comes late. It
 * is held to every combination in which the upstream is truthful: an answer that is not the work's own has a 5xx
 * status, or says `Idempotency-Outcome: unknown`. It has no HTTP/2.
 */
test('the gateway, over HTTP/1.1', async () => {
  const othersSay = (status) => (status >= 500 ? {} : { 'idempotency-outcome': 'unknown' })
  const app = expressApp(express, (app, chain) => app.post('/pay', chain), othersSay)
  // A 503 makes the gateway probe its upstream, and that request has no script.
  const upstream = createServer((req, res) => (req.method === 'POST' ? app(req, res) : res.end()))
  const { url } = await startGateway(await listen(upstream))
  const perform = (scenario) => play(scenario, url, 'HTTP/1.1', { isServerWatched: false })
  expect(await faultsIn(scenarios, perform, { seesWhoAnswers: false })).toEqual([])
})
