/** Plays every shape of route under the instrumentation in argv[2], on each later framework. Nothing is exported. */
import { cpSync, mkdirSync, mkdtempSync, rmSync } from 'node:fs'
import { createRequire } from 'node:module'
import { ROOT } from '../../../harness/processes.js'

const [instrumentation, ...frameworks] = process.argv.slice(2)
const require = createRequire(import.meta.url)

// These packages know Express 4 only by its real name, so it gets a folder in which it has that.
mkdirSync(`${ROOT}/.cache`, { recursive: true })
const folder = mkdtempSync(`${ROOT}/.cache/express4-`)
process.on('exit', () => rmSync(folder, { recursive: true }))
for (const [from, to = from] of [['express4', 'express'], ['express-async-errors']])
  cpSync(`${ROOT}/node_modules/${from}`, `${folder}/node_modules/${to}`, { recursive: true })
const requireBeside = createRequire(`${folder}/index.js`)
const load = (name) => (name === 'express4' ? requireBeside('express') : require(name))

/** Who has made a span, or wrapped a function, since the last framework's turn. */
const sources = new Set<string>()

function startOpenTelemetry(...instrumentations) {
  const { NodeTracerProvider } = require('@opentelemetry/sdk-trace-node')
  const nothing = async () => {}
  const onStart = (span) => sources.add(span.instrumentationScope.name)
  new NodeTracerProvider({
    spanProcessors: [{ onStart, onEnd: nothing, forceFlush: nothing, shutdown: nothing }],
  }).register()
  for (const [name, member, options] of [
    ['@opentelemetry/instrumentation-http', 'HttpInstrumentation'],
    ...instrumentations,
  ])
    new (require(name)[member])(options).enable()
  // The patch is made at the next `require`.
  require('node:http')
}

const START = {
  'express-async-errors'() {
    requireBeside('express-async-errors')
    const handler = () => {}
    if (load('express4').Router().use(handler).stack[0].handle !== handler) sources.add('express')
  },
  OpenTelemetry: () =>
    startOpenTelemetry(
      ['@opentelemetry/instrumentation-express', 'ExpressInstrumentation'],
      ['@opentelemetry/instrumentation-router', 'RouterInstrumentation'],
      ['@opentelemetry/instrumentation-koa', 'KoaInstrumentation'],
      ['@opentelemetry/instrumentation-nestjs-core', 'NestInstrumentation'],
      ['@fastify/otel', 'FastifyOtelInstrumentation', { registerOnInitialization: true }],
    ),
  "OpenTelemetry's former package for Fastify": () =>
    startOpenTelemetry(['@opentelemetry/instrumentation-fastify', 'FastifyInstrumentation']),
  Sentry() {
    const Sentry = require('@sentry/node')
    // Sentry instruments nothing without an address. This transport drops all that it is given.
    const transport = () => ({ send: async () => ({}), flush: async () => true })
    const client = Sentry.init({ dsn: 'http://key@127.0.0.1/1', transport, tracesSampleRate: 1, spotlight: false })
    client.on('spanEnd', (span) =>
      sources.add(JSON.stringify(Sentry.spanToJSON(span)).match(/auto\.[\w.]+/)?.[0] ?? ''),
    )
  },
}
START[instrumentation]()

const { faultsOfRoutes, routeApps } = await import('./routes.js')
const results = {}
for (const name of frameworks) {
  const faults = await faultsOfRoutes(routeApps(load)[name], { hidesRoutes: name === 'Koa' })
  const isInstrumented = [...sources].some((source) => source.includes(name.split(' ')[0].toLowerCase()))
  results[name] = { isInstrumented, faults }
  sources.clear()
}
process.stdout.write(JSON.stringify(results), () => process.exit())
