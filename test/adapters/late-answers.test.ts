/** Middleware removes a card number from each answer, and a timer between it and the handler answers first. */
import { getRequestListener } from '@hono/node-server'
import express from 'express'
import Fastify from 'fastify'
import { Hono } from 'hono'
import { Hono as Hono5 } from 'hono5'
import Koa from 'koa'
import { from, map, race } from 'rxjs'
import { expect, test, vi } from 'vitest'
import { idempotent as forExpress } from '../../src/adapters/express.js'
import { idempotent as forFastify } from '../../src/adapters/fastify.js'
import { idempotent as forHono } from '../../src/adapters/hono.js'
import { idempotent as forKoa } from '../../src/adapters/koa.js'
import { createGuard, openMemory } from '../../src/index.js'
import { latch, post, serve, silent } from '../support/http.js'
import { serveNest } from '../support/nest.js'

const options = { tenant: 'shop' }
const CARD = '4242424242424242'
const withoutCard = ({ card: _card, ...rest }) => rest
const urlOf = async (listener) => (await serve(listener)).url

// Each app has `strip`, `timer` and the handler in that order, with the guard at `place` among them. The timer answers
// when `timeUp()` resolves. Once it has done its work, `strip` waits for `logged()`.

function onExpress({ guard, place, pay, timeUp }) {
  const strip = (_req, res, next) => {
    const json = res.json.bind(res)
    res.json = (body) => json(withoutCard(body))
    next()
  }
  const timer = (_req, res, next) => next(void timeUp().then(() => res.status(503).json({})))
  const chain = [strip, timer, async (_req, res) => res.status(201).json(await pay())]
  return urlOf(express().post('/', ...chain.slice(0, place), forExpress(guard, options, ...chain.slice(place))))
}

function onKoa({ guard, place, pay, timeUp, logged }) {
  const strip = async (ctx, next) => {
    await next()
    if (ctx.body?.card) ctx.body = withoutCard(ctx.body)
    await logged()
  }
  const timer = (ctx, next) =>
    Promise.race([next(), timeUp().then(() => Object.assign(ctx, { status: 503, body: {} }))])
  const chain = [strip, timer, async (ctx) => Object.assign(ctx, { body: await pay(), status: 201 })]
  const app = new Koa()
  for (const middleware of [...chain.slice(0, place), forKoa(guard, options, ...chain.slice(place))])
    app.use(middleware)
  return urlOf(app.callback())
}

const onHono =
  (App) =>
  ({ guard, place, pay, timeUp, logged }) => {
    const strip = async (c, next) => {
      await next()
      if (c.res.ok) c.res = Response.json(withoutCard(await c.res.json()), { status: c.res.status })
      await logged()
    }
    const timer = (c, next) => Promise.race([next(), timeUp().then(() => c.json({}, 503))])
    const chain = [strip, timer, async (c) => c.json(await pay(), 201)].toSpliced(place, 0, forHono(guard, options))
    return urlOf(getRequestListener(new App().post('/', ...chain).fetch, { overrideGlobalObjects: false }))
  }

const onNest =
  (platform) =>
  ({ guard, place, pay, timeUp }) => {
    const strip = { intercept: (_context, next) => next.handle().pipe(map((value) => value && withoutCard(value))) }
    const timer = { intercept: (_context, next) => race(next.handle(), from(timeUp().then(() => ({})))) }
    const chain = [strip, timer]
    return serveNest(platform, { guard, pay, outer: chain.slice(0, place), inner: chain.slice(place) })
  }

async function onFastify({ guard, pay, timeUp }) {
  const app = Fastify().addHook('preSerialization', async (_request, _reply, value) => withoutCard(value))
  app.addHook('onRequest', async (_request, reply) => void timeUp().then(() => void reply.code(503).send({})))
  return urlOf((await app.post('/', forFastify(guard, options, pay)).ready()).routing)
}

const APPS = {
  Express: onExpress,
  Koa: onKoa,
  'Hono 4': onHono(Hono),
  'Hono 5': onHono(Hono5),
  'Nest on Express': onNest('Express'),
  'Nest on Fastify': onNest('Fastify'),
  Fastify: onFastify,
}
const PLACES = ['before the middleware', 'before the timer', 'after the timer']

async function retryAfterTimer(start, place, { isStripSlow = false } = {}) {
  const guard = createGuard({ store: openMemory(), logger: silent })
  const [paying, provider, finished] = [latch(), latch(), latch()]
  guard.subscribe((event) => event.type === 'finished' && finished.open())
  const pay = vi.fn(() => paying.open() ?? provider)
  const answer = () => provider.open({ id: 1, card: CARD })
  const timers = [paying]
  const timeUp = () => timers.pop() ?? latch()
  const logged = () => isStripSlow && (answer() ?? new Promise(setImmediate))
  const url = await start({ guard, place, pay, timeUp, logged })
  await post(url, 'k')
  answer()
  await finished
  const { text } = await post(url, 'k')
  return { text, runs: pay.mock.calls.length }
}

const SAFE = { text: expect.stringMatching(/^\{"id":1\}$|its response is not stored/), runs: 1 }

for (const [name, start] of Object.entries(APPS)) {
  test.each(name === 'Fastify' ? PLACES.slice(2) : PLACES)(
    `${name}, guarded %s, gives no retry the number`,
    async (place) => {
      expect(await retryAfterTimer(start, PLACES.indexOf(place))).toEqual(SAFE)
    },
  )
}

test.each(['Koa', 'Hono 4'])(
  '%s gives no retry the number if the handler ends while the middleware still runs',
  async (name) => {
    expect(await retryAfterTimer(APPS[name], 0, { isStripSlow: true })).toEqual(SAFE)
  },
)
